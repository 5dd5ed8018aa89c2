use batchlock::{Result, locked};

#[locked(keys = "a", blocking)]
async fn is_async() -> Result<()> { Ok(()) }

#[locked(keys = "a", blocking)]
fn makes_a_future() -> impl Future<Output = Result<()>> { async move { Ok(()) } }

#[locked(keys = "a", blocking)]
fn awaits() -> Result<()> { is_async().await }

#[locked(keys = "a", blocking = true)]
fn has_a_value() -> Result<()> { Ok(()) }

fn main() {}
