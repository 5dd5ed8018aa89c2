use batchlock::{Result, locked};

struct Order { id: u64 }

#[locked(keys = [])]
async fn empty() -> Result<()> { Ok(()) }

#[locked(keys = ids.iter().map(|id| "sku:{id}"))]
async fn never_filled_in(ids: &[u64]) -> Result<()> { Ok(()) }

#[locked(keys = "user:{name.trim()}")]
async fn call_in_template(name: &str) -> Result<()> { Ok(()) }

#[locked(keys = "order:{order.number}")]
async fn no_such_field(order: Order) -> Result<()> { Ok(()) }

#[locked(keys = name)]
async fn one_value(name: String) -> Result<()> { Ok(()) }

#[locked(keys = [order])]
async fn not_display(order: Order) -> Result<()> { Ok(()) }

#[locked(keys = orders)]
async fn items_not_display(orders: Vec<Order>) -> Result<()> { Ok(()) }

#[locked(keys = coupon)]
async fn option(coupon: Option<String>) -> Result<()> { Ok(()) }

#[locked(keys = ["a", coupon])]
async fn option_not_spread(coupon: Option<String>) -> Result<()> { Ok(()) }

#[locked(keys = text.parse::<u64>())]
async fn result(text: &str) -> Result<()> { Ok(()) }

#[locked(keys = [..parsed])]
async fn result_spread(parsed: &Result<u64>) -> Result<()> { Ok(()) }

fn main() {}
