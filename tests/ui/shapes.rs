use batchlock::{Result, locked};

#[locked(keys = "a")]
fn not_async() -> Result<()> { Ok(()) }

#[locked(keys = "a")]
fn starts_unlocked() -> impl Future<Output = Result<()>> {
    println!("this would run with nothing held");
    async move { Ok(()) }
}

#[locked(keys = "a")]
struct NotAFunction;

trait Store {
    #[locked(keys = "a")]
    async fn no_body(&self) -> Result<()>;
}

struct MyError;

#[locked(keys = "a")]
async fn error_without_from() -> Result<(), MyError> { Ok(()) }

#[locked(keys = "a")]
async fn no_result() {}

#[locked(keys = "a")]
async fn half_typed(name: String) -> Result<()> {
    name.;
    Ok(())
}

fn main() {
    let _ = (not_async(), half_typed(String::new()));
}
