global:
  scrape_interval: 5s
  evaluation_interval: 30s

rule_files: [../helm/nearside/files/rules.yaml]

scrape_configs:
  - job_name: nearside
    # Read again whenever a file changes.
    file_sd_configs:
      - files: [targets/*.json]
        refresh_interval: 10s
