use batchlock::{Result, locked};

struct Order { id: u64, skus: Vec<u64> }

#[locked(keys = "{users[..]}:{skus[..]}")]
async fn two_lists(users: &[u64], skus: &[u64]) -> Result<()> { Ok(()) }

#[locked(keys = "sku:{orders[..].skus[..]}")]
async fn list_in_a_list(orders: &[Order]) -> Result<()> { Ok(()) }

#[locked(keys = "sku:{skus[1..]}")]
async fn part_of_a_list(skus: &[u64]) -> Result<()> { Ok(()) }

#[locked(permit = "partner:{names[..]}", limit = 5)]
async fn permit(names: &[&str]) -> Result<()> { Ok(()) }

#[locked(keys = "a", label = "order {ids[..]}")]
async fn label(ids: &[u64]) -> Result<()> { Ok(()) }

#[locked(keys = Some("sku:{skus[..]}"))]
async fn never_filled_in(skus: &[u64]) -> Result<()> { Ok(()) }

#[locked(keys = "user:{name[..]}")]
async fn not_a_list(name: String) -> Result<()> { Ok(()) }

#[locked(keys = "user:{parsed[..]}")]
async fn result(parsed: Result<u64>) -> Result<()> { Ok(()) }

#[locked(keys = "order:{orders[..]}")]
async fn not_display(orders: &[Order]) -> Result<()> { Ok(()) }

#[locked(keys = "order:{orders[..].number}")]
async fn no_such_field(orders: &[Order]) -> Result<()> { Ok(()) }

#[locked(keys = "sku:{skus}")]
async fn forgot_the_dots(skus: Vec<u64>) -> Result<()> { Ok(()) }

fn main() {}
