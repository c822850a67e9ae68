//! A queue's consumer sends its message's context with every call, and does nothing more.

use super::{HEADER, Pod, Setup};
use crate::support::{Call, Origin, Program};

async fn message_of(producer: &Pod, customer: &str) -> String {
    producer.receive_from(customer).await.look_up().await.header(HEADER)
}

fn call(consumer: &Pod, service: &str, context: &str) -> Call {
    Call::to(consumer.sidecar.outbound(), "/customers/1")
        .header("host", service)
        .header(HEADER, context)
}

#[tokio::test]
async fn the_context_names_its_caller_unless_the_call_names_another() {
    let (customers, next) = (Origin::counting(&[]).await, Origin::counting(&[]).await);
    let setup = || Setup {
        next: Some(next.address),
        context: "keys: [{ env: KEY }], headers: [x-flag]",
        ..Setup::default()
    };
    let (producer, consumer) =
        (Pod::start(&customers, setup()).await, Pod::start(&customers, setup()).await);
    let request = producer.sidecar.get("/").customer("acme").user("ann").header("x-flag", "on");
    let context = producer.receive(request).await.look_up().await.header(HEADER);

    let look_up = || call(&consumer, "customers", &context);
    assert_eq!([look_up().text().await, look_up().customer("acme").text().await], ["1", "1"]);
    assert_eq!(look_up().customer("zeta").text().await, "2");
    // What the consumer is shown names the same caller, for a message of its own.
    call(&consumer, "next", &look_up().await.header(HEADER)).await;
    let seen = &next.seen()[0];
    assert_eq!(
        ["x-customer-id", "x-user-id", "x-flag"].map(|name| seen.header(name)),
        ["acme", "ann", "on"]
    );

    // A caller from outside gains nothing by it, though the app passes it on.
    let served = consumer.receive(consumer.sidecar.get("/").header(HEADER, &context)).await;
    assert_eq!(served.look_up().header(HEADER, &context).text().await, "3");
}

#[tokio::test]
async fn a_consumer_reads_its_own_writes_under_this_message_and_those_that_were_waiting() {
    let customers = Origin::counting(&[]).await;
    let route = "share: customer, propagate: { ttl: 1m }, cache: { ttl: 1m }";
    let producer = Pod::start(&customers, Setup::default()).await;
    let consumer = Pod::start(&customers, Setup { route, ..Setup::default() }).await;
    let (first, waiting) =
        (message_of(&producer, "acme").await, message_of(&producer, "acme").await);
    let look_up = async |context| call(&consumer, "customers", context).text().await;
    assert_eq!([look_up(&first).await, look_up(&waiting).await], ["1", "2"]);
    assert_eq!(call(&consumer, "customers", "forged").customer("acme").text().await, "3");

    let write = Call::to(consumer.sidecar.outbound(), "/elsewhere").header("host", "customers");
    assert_eq!(write.header(HEADER, &first).method("PUT").text().await, "4");
    assert_eq!([look_up(&first).await, look_up(&waiting).await], ["5", "6"]);
    assert_eq!(call(&consumer, "customers", "forged").customer("acme").text().await, "7");
}

#[tokio::test]
#[ignore = "needs python3 with confluent-kafka"]
async fn the_kafka_example_prints_what_its_page_says() {
    let run = format!("python3 ../../examples/kafka/demo.py {}", crate::support::binary());
    let printed = Program::output(&run).await;
    assert!(
        printed.lines().count() == 7 && include_str!("../../../docs/queues.md").contains(&printed),
        "{printed}"
    );
}
