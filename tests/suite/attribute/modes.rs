use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::{Result, global, locked};

use super::{assert_send, isolated};
use crate::support::*;

/// Each held key with its mode.
async fn modes() -> Result<String> {
    let holders = global()?.list("", 99).await?;
    Ok(Vec::from_iter(holders.iter().map(|it| format!("{} {:?}", it.key(), it.mode()))).join(", "))
}

#[tokio::test]
async fn one_batch_has_every_mode_whatever_the_order_of_the_options() {
    #[locked(limit = 5, permit = "api:{tenant}", shared = "tenant:{tenant}", keys = skus)]
    async fn order(tenant: u8, skus: Vec<&str>) -> Result<(String, usize)> {
        Ok((modes().await?, skus.len()))
    }
    isolated(async {
        let (held, _) = assert_send(order(7, vec!["jam", "tea"])).await.unwrap();
        assert_eq!(held, "api:7 Permit, jam Exclusive, tea Exclusive, tenant:7 Shared");
    })
    .await;
}

#[tokio::test]
async fn shared_takes_every_form_that_keys_does() {
    #[locked(shared = names)]
    #[locked(shared = format!("b{id}"))]
    #[locked(shared = ["c{id}", name, ..optional, ..(5..=id).map(|it| format!("f{it}"))])]
    #[locked(shared = [text.parse::<u8>()?])]
    async fn read(
        id: u8,
        names: &[&str],
        name: &str,
        optional: Option<char>,
        text: &str,
    ) -> anyhow::Result<String> {
        Ok(modes().await?.replace(" Shared,", ""))
    }
    isolated(async {
        assert_eq!(read(5, &["a"], "d", Some('e'), "9").await.unwrap(), "9 a b5 c5 d e f5 Shared");
        assert!(read(5, &["a"], "d", None, "not a number").await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_permit_is_any_one_key_and_its_limit_any_expression() {
    struct Partner {
        name: String,
        lines: u32,
    }
    impl Partner {
        #[locked(permit = self.name, limit = self.lines + spare, wait = "0s")]
        async fn call(&self, spare: u32) -> Result<String> {
            modes().await
        }
    }
    isolated(async {
        let acme = Partner { name: "acme".into(), lines: 0 };
        let _taken = global().unwrap().lock_permit("acme", 1).await.unwrap();
        assert_eq!((kind(acme.call(0).await), kind(acme.call(1).await)), (InvalidInput, Busy));
        assert_eq!(acme.call(2).await.unwrap(), "acme Permit, acme Permit");
    })
    .await;
}

#[tokio::test]
async fn a_body_that_reads_a_key_cannot_call_one_that_writes_it() {
    #[locked(shared = "doc")]
    async fn read(then_write: bool) -> Result<()> {
        if then_write { Box::pin(write()).await } else { Ok(()) }
    }
    #[locked(keys = "doc", wait = "forever")]
    async fn write() -> Result<()> {
        read(false).await
    }
    isolated(async {
        write().await.unwrap();
        assert_fails(read(true).await, InvalidInput, "make the outer request exclusive");
    })
    .await;
}

#[tokio::test]
async fn a_permit_takes_a_weight_and_a_window() {
    struct Job {
        gigabytes: u32,
    }
    #[locked(permit = "gpu", limit = 80, weight = job.gigabytes)]
    async fn train(job: Job) -> Result<u32> {
        Ok(global()?.holders(["gpu"]).await?[0].weight() + job.gigabytes)
    }
    #[locked(weight = tokens, per = "1h", keys = "chat:{id}", permit = "llm", limit = 90_000, wait = "0s")]
    async fn answer(id: u8, tokens: u32) -> Result<String> {
        modes().await
    }
    #[locked(permit = "cron", limit = 1, per = window, wait = "0s", blocking)]
    fn tick(window: std::time::Duration) -> Result<()> {
        Ok(())
    }
    isolated(async {
        assert_eq!(assert_send(train(Job { gigabytes: 24 })).await.unwrap(), 48);
        assert_eq!(answer(1, 60_000).await.unwrap(), "chat:1 Exclusive, llm Rate");
        assert!(answer(2, 30_001).await.unwrap_err().retry_after().is_some());
        assert_eq!(kind(answer(2, 90_001).await), InvalidInput);
        assert!(tick(600 * SECOND).is_ok() && tick(600 * SECOND).is_err());
        global().unwrap().force_release(["cron", "llm"]).await.unwrap();
    })
    .await;
}
