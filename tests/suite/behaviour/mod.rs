//! One suite, run on the memory store, on one server and on a cluster.

/// Makes a test for each store from each named `async fn(Locker)`.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test]
            async fn $test() {
                testkit::soon(super::$test(crate::support::builder().in_memory().unwrap())).await;
            }
        )*}

        mod one_server {$(
            #[tokio::test]
            async fn $test() {
                let server = testkit::Server::start();
                testkit::soon(super::$test(crate::support::connect(server.url()).await)).await;
            }
        )*}

        mod cluster {$(
            #[tokio::test]
            async fn $test() {
                let cluster = testkit::Cluster::start();
                testkit::soon(super::$test(crate::support::connect(cluster.url()).await)).await;
            }
        )*}
    };
}

mod admin;
mod leases;
mod locking;
mod nesting;
