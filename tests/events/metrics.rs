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
