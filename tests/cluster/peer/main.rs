//! The apps and clients that the cluster tests run in pods.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod client;
mod server;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => server::serve(None).await,
        ["serve", last_call] => server::serve(Some(last_call)).await,
        ["get", url, ref headers @ ..] => {
            println!("{}", client::send(url, headers, "").await.unwrap());
        }
        ["post", url, body] => println!("{}", client::send(url, &[], body).await.unwrap()),
        ["load", url] => println!("{}", client::load(url).await),
        ["visit", url, first] => println!("{}", client::visit(url, first.parse().unwrap()).await),
        ["tally", url, count] => println!("{}", client::tally(url, count.parse().unwrap()).await),
        ["rpc", url, count, ref headers @ ..] => {
            println!("{}", client::rpc(url, count.parse().unwrap(), headers).await);
        }
        ["intrude", address] => println!("{}", client::intrude(address).await),
        ["hold", address] => client::hold(address, true).await,
        ["pool", address] => client::hold(address, false).await,
        ["greeting", address] => println!("{}", client::greeting(address).await),
        ["tls", address] => println!("{}", client::over_tls(address).await),
        ["hesitate", address, path] => println!("{}", client::after_silence(address, path).await),
        _ => panic!("unknown command"),
    }
}
