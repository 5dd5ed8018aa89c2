//! batchlock beside its peers. Each part prints a Markdown table.

mod chart;
mod contenders;
mod contention;
mod fence;
mod guards;
mod load;
mod local;
mod ours;
mod python;
mod quorum;
mod rates;
mod rows;
mod sample;
mod sharing;
mod sizes;
mod speed;
mod usage;
mod waiting;

use anyhow::{Result, bail};

/// `guards` goes first, because it measures how the process's memory grows.
const PARTS: [&str; 13] = [
    "guards",
    "local",
    "sizes",
    "speed",
    "contention",
    "keeping",
    "cluster",
    "quorum",
    "sharing",
    "rates",
    "fence",
    "load",
    "python",
];

#[tokio::main]
async fn main() -> Result<()> {
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    if let [child, name, size] = &chosen[..]
        && child == load::CHILD
    {
        load::run_case(name, size.parse()?).await;
        // Its backlog is of no more interest.
        std::process::exit(0);
    }
    if let Some(unknown) = chosen.iter().find(|name| !PARTS.contains(&name.as_str())) {
        bail!("there is no part called {unknown}; the parts are {}", PARTS.join(", "));
    }
    let version: Option<String> = testkit::Server::start().info("redis_version");
    let server = format!("Redis {}", version.unwrap_or_default());
    println!(
        "{server}, {} cores. Figures are medians, with the middle half of the rounds.",
        std::thread::available_parallelism()?
    );
    let (mut alone, mut contended) = (Vec::new(), Vec::new());
    for part in
        PARTS.into_iter().filter(|part| chosen.is_empty() || chosen.iter().any(|name| name == part))
    {
        println!("\n## {part}\n");
        match part {
            "guards" => guards::run().await?,
            "local" => local::run().await?,
            "sizes" => sizes::on_one_server().await?,
            "speed" => alone = speed::run().await?,
            "contention" => contended = contention::hand_overs().await?,
            "keeping" => contention::keeping().await?,
            "quorum" => quorum::run().await?,
            "sharing" => sharing::run().await?,
            "rates" => rates::run().await?,
            "fence" => fence::run().await?,
            "load" => load::run()?,
            "python" => python::run()?,
            _ => sizes::on_a_cluster().await?,
        }
    }
    if !alone.is_empty() && !contended.is_empty() && !rows::are_narrowed() {
        let groups = [("Without contention", &alone[..]), ("With contention", &contended)];
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.svg");
        std::fs::write(path, chart::draw(&server, &groups))?;
    }
    Ok(())
}
