use batchlock::{Locker, Result, locked};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{sleep, timeout};

use crate::log::Log;
use crate::support::*;

#[locked(keys = key, label = "secret label", locker = locker, wait = "3s")]
async fn work(locker: &Locker, key: [&str; 1], seconds: u32) -> Result<()> {
    sleep(seconds * SECOND).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn each_request_is_measured_under_its_function_alone() {
    let (_log, recorder) = (Log::start(), PrometheusBuilder::new().build_recorder());
    let (_recording, locker) = (metrics::set_default_local_recorder(&recorder), paused());
    let value = |name: &str, outcome: &str| {
        let series = format!(r#"batchlock_{name}{{function="events::metrics::work"{outcome}}} "#);
        let text = recorder.handle().render();
        let found = text.lines().find_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok());
        found.unwrap_or_else(|| panic!("there is no {series} in {text}"))
    };
    let work = |seconds| work(&locker, ["secret key"], seconds);
    let midway = async {
        sleep(SECOND / 2).await;
        (value("held", ""), value("waiting", ""))
    };
    let (.., midway) =
        tokio::join!(biased; work(2), work(5), work(0), timeout(SECOND, work(0)), midway);
    assert_eq!(midway, (1.0, 3.0));
    assert_eq!((value("wait_seconds_sum", ""), value("hold_seconds_sum", "")), (6.0, 7.0));

    let evict = async {
        sleep(SECOND).await;
        locker.force_release(["secret key"]).await
    };
    let _ = tokio::join!(
        work(5),
        evict,
        self::work(&locker, [""], 0),
        locker.lock(["a"]).into_future()
    );
    let outcomes = ["granted", "busy", "cancelled", "lost", "invalid_input"];
    let counts = outcomes.map(|it| value("requests_total", &format!(",outcome={it:?}")));
    assert_eq!(counts, [3.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!((value("held", ""), value("waiting", "")), (0.0, 0.0));
    let text = recorder.handle().render();
    assert!(
        text.contains(r#"function="none""#) && text.contains("# HELP") && !text.contains("secret")
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_runs_on_after_a_loss_no_longer_counts_as_held() {
    let (_log, recorder) = (Log::start(), PrometheusBuilder::new().build_recorder());
    let (_recording, locker) = (metrics::set_default_local_recorder(&recorder), paused());
    let assert_held = |count| {
        let (text, series) = (recorder.handle().render(), r#"batchlock_held{function="none"}"#);
        assert!(text.contains(&format!("{series} {count}\n")), "{text}");
        assert_eq!(locker.stats().held(), count);
    };
    let parts = locker.lock(["a", "b"]).await.unwrap().split();
    let lead = async |held: batchlock::Held| {
        assert_held(2);
        locker.force_release(["leader", "a"]).await.unwrap();
        tokio::join!(held.lost(), parts[1].lost());
        assert_held(0);
    };
    locker.lock(["leader"]).on_lost(batchlock::OnLost::Finish).run(lead).await.unwrap();
    drop(parts);
    assert_held(0);
}

#[tokio::test(start_paused = true)]
async fn every_outcome_has_a_series_after_one_lock() {
    let (_log, recorder) = (Log::start(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    work(&paused(), ["a"], 0).await.unwrap();
    let text = recorder.handle().render();
    for outcome in "cancelled busy lost unavailable rejected invalid_input closed".split(' ') {
        assert!(text.contains(&format!("work\",outcome={outcome:?}}} 0\n")), "{outcome}: {text}");
    }
}
