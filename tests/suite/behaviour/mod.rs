//! One suite, run on the memory store, on one server and on a cluster. On Redis it has only the
//! documented rights.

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
                server.add_user(true);
                let url = testkit::as_user(&server.url());
                testkit::soon(super::$test(crate::support::connect(url).await)).await;
            }
        )*}

        mod cluster {$(
            #[tokio::test]
            async fn $test() {
                let cluster = testkit::Cluster::start();
                cluster.nodes.iter().for_each(|node| node.add_user(true));
                let url = testkit::as_user(&cluster.url());
                testkit::soon(super::$test(crate::support::connect(url).await)).await;
            }
        )*}
    };
}

/// Makes a test on a quorum too, from each function that needs only exclusive keys.
macro_rules! on_a_quorum {
    ($($test:ident),* $(,)?) => {
        mod quorum {$(
            #[tokio::test]
            async fn $test() {
                let quorum = testkit::Quorum::start(3);
                let urls = quorum.urls().into_iter().map(|url| testkit::as_user(&url));
                let locker = crate::support::builder().connect_quorum(urls).await.unwrap();
                testkit::soon(super::$test(locker)).await;
            }
        )*}
    };
}

mod admin;
mod detaching;
mod downgrading;
mod errors;
pub mod keeping;
mod leases;
mod lenders;
mod locking;
mod modes;
mod nested_modes;
mod nesting;
pub mod picking;
mod rates;
mod weights;
