//! `nearside demo`. Its counts are asserted; its speeds are not.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Call, nearside};

/// What `demo --serve` has printed. It is stopped when dropped.
pub struct Demo(pub Value, Child);

impl Demo {
    pub fn serve(flags: &[&str]) -> Self {
        let mut child = nearside()
            .args(["demo", "--serve", "--json"])
            .args(flags)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(serde_json::from_str(&line).unwrap(), child)
    }

    pub fn api(&self) -> SocketAddr {
        self.0["api"].as_str().unwrap().parse().unwrap()
    }

    pub fn admins(&self) -> Vec<SocketAddr> {
        serde_json::from_value(self.0["admins"].clone()).unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.1), Signal::TERM).unwrap();
        assert!(self.1.wait().unwrap().success() || std::thread::panicking());
    }
}

#[test]
fn it_measures_eight_five_and_three_inside_calls_and_loses_nothing() {
    let output = nearside().args(["demo", "--json", "--seconds", "1"]).output().unwrap();

    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let runs = report["runs"].as_array().unwrap().iter();
    let calls: Vec<_> = runs.map(|run| run["inside_calls_per_request"].clone()).collect();
    assert_eq!(json!(calls), json!([8.0, 5.0, 3.0, 8.0, 5.0, 3.0]));
    let of_runs = |scene: &str, figure: &str| -> Vec<f64> {
        report[scene]["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run[figure].as_f64().unwrap())
            .collect()
    };
    let [plain, context, cached, _] = of_runs("mixed", "inside_calls_per_request")[..] else {
        panic!()
    };
    assert!(plain > 7.4 && context < plain - 2.5 && cached < context, "{}", report["mixed"]);
    // Whether two replicas give a stale answer in so short a run is chance.
    let [0.0, 0.0, 0.0, _] = of_runs("mixed", "stale")[..] else { panic!("{}", report["mixed"]) };
    let [(11.5..13.0), (..3.0)] = of_runs("grpc", "inside_calls_per_request")[..] else {
        panic!("{}", report["grpc"])
    };
    assert_eq!(of_runs("grpc", "stale"), [0.0, 0.0]);
    assert!(report["batching"]["calls"].as_u64() < report["batching"]["lookups"].as_u64());
    let events = |figure: &str| report["events"][figure].as_f64().unwrap();
    assert!((1.0..=10.0 + 50.0 * events("seconds")).contains(&events("delivered")));
    assert_eq!(report["flood"]["quiet"]["refused"], 0);
    // A burst, 1.5 s of the rate, and those in flight. A busy machine may not even send that many.
    let served = report["flood"]["flooding"]["served"].as_u64().unwrap();
    assert!((1..=100 + 150 + 8).contains(&served), "{}", report["flood"]);
    assert_eq!(
        (&report["drain"]["lost"], &report["drain"]["received"]),
        (&json!(0), &report["drain"]["sent"])
    );
}

#[tokio::test]
async fn serve_leaves_it_running_and_clears_up_when_told_to_stop() {
    let demo = Demo::serve(&[]);
    let (api, serving) = (demo.api(), demo.0.clone());

    let dashboard = Call::to(api, "/dashboard").customer("3").user("7").await;
    let calls = Call::to(api, "/calls").await;
    drop(demo);

    assert_eq!(dashboard.json()["sections"][2]["customer"]["id"], "3");
    assert_eq!(calls.json()["inside_calls"], 5);
    assert!(std::net::TcpStream::connect(api).is_err());
    assert!(!Path::new(serving["configs"].as_str().unwrap()).exists());
}
