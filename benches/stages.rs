//! Times the hot stages alone: `cargo bench --bench stages`.

use criterion::Criterion;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, mut stage) in nearside::stages::all()? {
        criterion.bench_function(name, |bencher| bencher.iter(&mut stage));
    }
    criterion.final_summary();
    Ok(())
}
