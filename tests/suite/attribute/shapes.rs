use std::fmt::{Debug, Display};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use batchlock::{global, locked};
use tracing::instrument;

use super::{assert_send, isolated, locked_now};

#[derive(Debug)]
struct Shop {
    name: String,
}

fn shop() -> Shop {
    Shop { name: "s".into() }
}

impl Shop {
    #[locked(keys = "{self.name}")]
    async fn borrowed<'a>(&'a self, _other: &str) -> Result<(&'a str, String)> {
        Ok((&self.name, locked_now().await))
    }

    #[locked(keys = [self.name])]
    async fn mutable(&mut self) -> Result<&mut String> {
        self.name = locked_now().await + "!";
        Ok(&mut self.name)
    }

    #[locked(keys = "{self.name}")]
    async fn owned(mut self) -> Result<Self> {
        self.name += &locked_now().await;
        Ok(self)
    }

    #[locked(keys = "{self.name}")]
    async fn boxed(self: Box<Self>) -> Result<String> {
        Ok(locked_now().await)
    }

    #[locked(keys = "{self.name}")]
    async fn shared(self: &Arc<Self>) -> Result<String> {
        Ok(locked_now().await)
    }

    #[locked(keys = "{self.name}")]
    async fn pinned(self: Pin<&mut Self>) -> Result<String> {
        Ok(locked_now().await)
    }
}

#[tokio::test]
async fn every_receiver() {
    isolated(async {
        assert_eq!(assert_send(shop().borrowed("")).await.unwrap(), ("s", "s".into()));
        assert_eq!(shop().mutable().await.unwrap(), "s!");
        assert_eq!(shop().owned().await.unwrap().name, "ss");
        assert_eq!(Box::new(shop()).boxed().await.unwrap(), "s");
        assert_eq!(Arc::new(shop()).shared().await.unwrap(), "s");
        assert_eq!(Pin::new(&mut shop()).pinned().await.unwrap(), "s");
    })
    .await;
}

#[tokio::test]
async fn generics_patterns_and_attributes() {
    #[must_use = "an attribute above"]
    #[locked(keys = [key, "{a}{b}{name}{N}", ..rest])]
    #[allow(clippy::toplevel_ref_arg)]
    async fn generic<K, const N: usize>(
        key: &K,
        (a, mut b): (u8, u8),
        Shop { name, .. }: Shop,
        &[_, ref rest @ ..]: &[u8; 2],
        _: [(); N],
        #[cfg(any())] absent: Missing,
        #[expect(unused_variables)] unused: u8,
    ) -> Result<String>
    where
        K: Display + ?Sized,
    {
        #![allow(unused_assignments)]
        b = 0;
        Ok(locked_now().await)
    }
    isolated(async {
        assert_eq!(generic("k", (1, 2), shop(), &[8, 9], [(); 2], 0).await.unwrap(), "12s2 9 k")
    })
    .await;
}

#[tokio::test]
async fn every_way_out_gives_the_plain_functions_value() {
    #[locked(keys = "a")]
    async fn leave(how: &str) -> Result<u8> {
        match how {
            "return" => return Ok(1),
            "bail" => bail!("bailed"),
            number => Ok(number.parse()?),
        }
    }
    isolated(async {
        assert_eq!((leave("return").await.unwrap(), leave("2").await.unwrap()), (1, 2));
        assert_eq!(leave("bail").await.unwrap_err().to_string(), "bailed");
        assert!(leave("x").await.unwrap_err().is::<std::num::ParseIntError>());
    })
    .await;
}

#[tokio::test]
async fn return_types_infer_and_coerce() {
    #[locked(keys = "a")]
    async fn boxed(number: bool) -> std::io::Result<Box<dyn Display>> {
        if number {
            return Ok(Box::new(1));
        }
        Ok(Box::new("text"))
    }
    #[locked(keys = "a", on_error = |error| Box::new(error))]
    async fn bare(number: bool) -> Box<dyn Display> {
        if number { Box::new(1) } else { Box::new("text") }
    }
    #[locked(keys = "a")]
    async fn opaque(
        text: &str,
    ) -> Result<impl Iterator<Item = impl Debug>, Box<dyn std::error::Error>> {
        Ok(text.chars().take("1".parse()?))
    }
    #[locked(keys = "a", on_error = |error| panic!("{error}"))]
    async fn never() -> ! {
        std::future::pending().await
    }
    isolated(async {
        assert_eq!(format!("{}{}", boxed(true).await.unwrap(), bare(false).await), "1text");
        assert_eq!(format!("{:?}", opaque("xy").await.unwrap().collect::<Vec<_>>()), "['x']");
        drop(never());
    })
    .await;
}

#[tokio::test]
async fn recursion_local_bodies_and_macro_rules() {
    #[locked(keys = ["root", "level:{depth}"])]
    async fn descend(depth: u8) -> Result<String> {
        let not_send = Rc::new(depth);
        if *not_send == 0 { Ok(locked_now().await) } else { Box::pin(descend(depth - 1)).await }
    }
    macro_rules! make {
        ($name:ident($argument:ident), $key:literal, $wait:expr, $body:block) => {
            #[locked(keys = [$key, "own:{own}"], wait = $wait)]
            async fn $name($argument: Shop, own: u8) -> Result<String> $body
        };
    }
    make!(made(own), "shop:{own.name}", "1s", { Ok(own.name + &locked_now().await) });
    isolated(async {
        assert_eq!(descend(2).await.unwrap(), "level:0 level:1 level:2 root");
        assert_eq!(made(shop(), 1).await.unwrap(), "sown:1 shop:s");
    })
    .await;
}

trait Native {
    #[locked(keys = "default:{id}")]
    async fn provided(&self, id: u8) -> Result<String> {
        Ok(locked_now().await)
    }
    fn required(&self, id: u8) -> impl Future<Output = Result<String>> + Send;
}

impl Native for Shop {
    #[locked(keys = "{self.name}:{id}")]
    async fn required(&self, id: u8) -> Result<String> {
        Ok(locked_now().await)
    }
}

#[async_trait]
trait Boxed: Send + Sync {
    #[locked(keys = "default:{id}")]
    async fn provided(&self, id: u8) -> Result<String> {
        Ok(locked_now().await)
    }
    async fn patterns(&mut self, pair: (u8, String), names: &[u8]) -> Result<String>;
    async fn above(&mut self, pair: (u8, u8)) -> Result<String>;
    async fn below(&self, id: u8) -> Result<String>;
    async fn unit(&self, seen: &mut String);
}

#[async_trait]
impl Boxed for Shop {
    #[locked(keys = ["{self.name}:{id}", text, ..names], locker = self::global()?)]
    async fn patterns(&mut self, (id, text): (u8, String), names: &[u8]) -> Result<String> {
        let _: () = self.name.push_str(&text);
        Ok(format!("{} {}", self.name, locked_now().await))
    }

    #[instrument(skip(self), err)]
    #[locked(keys = "{self.name}:{id}")]
    async fn above(&mut self, (id, _): (u8, u8)) -> Result<String> {
        Ok(locked_now().await)
    }

    #[locked(keys = "{self.name}:{id}")]
    #[instrument(skip(self), ret)]
    async fn below(&self, id: u8) -> Result<String> {
        Ok(locked_now().await)
    }

    #[locked(keys = "unit", on_error = drop)]
    async fn unit(&self, seen: &mut String) {
        *seen = locked_now().await;
    }
}

#[async_trait(?Send)]
trait Local {
    async fn local(self: Rc<Self>) -> Result<String>;
}

#[async_trait(?Send)]
impl Local for Shop {
    #[locked(keys = "{self.name}")]
    async fn local(self: Rc<Self>) -> Result<String> {
        Ok(locked_now().await + &self.name)
    }
}

#[tokio::test]
async fn trait_methods() {
    isolated(async {
        assert_eq!(Native::provided(&shop(), 1).await.unwrap(), "default:1");
        assert_eq!(shop().required(1).await.unwrap(), "s:1");
        let object: &mut dyn Boxed = &mut shop();
        assert_eq!(object.provided(1).await.unwrap(), "default:1");
        assert_eq!(object.above((1, 2)).await.unwrap(), "s:1");
        assert_eq!(object.below(1).await.unwrap(), "s:1");
        assert_eq!(object.patterns((1, "t".into()), &[2]).await.unwrap(), "st 2 s:1 t");
        let mut seen = String::new();
        object.unit(&mut seen).await;
        assert_eq!(seen, "unit");
        assert_eq!(Rc::new(shop()).local().await.unwrap(), "ss");
    })
    .await;
}

#[tokio::test]
async fn instrument_in_either_order() {
    #[instrument(err)]
    #[locked(keys = "{name}")]
    async fn above(Shop { name, .. }: Shop) -> Result<String> {
        Ok(locked_now().await)
    }
    #[locked(keys = "{name}")]
    #[instrument(skip(name), err)]
    async fn below(Shop { name, .. }: Shop) -> Result<String> {
        Ok(locked_now().await)
    }
    isolated(async {
        assert_eq!(above(shop()).await.unwrap() + &below(shop()).await.unwrap(), "ss")
    })
    .await;
}

#[test]
fn a_layer_adds_under_a_kibibyte_whatever_the_bodys_size() {
    async fn plain<const N: usize>() -> Result<u8> {
        let buffer = [0; N];
        tokio::task::yield_now().await;
        Ok(std::hint::black_box(&buffer)[0])
    }
    #[locked(keys = "a")]
    async fn one<const N: usize>() -> Result<u8> {
        plain::<N>().await
    }
    #[locked(keys = "b")]
    async fn two<const N: usize>() -> Result<u8> {
        one::<N>().await
    }
    fn growth<const N: usize>() -> [usize; 2] {
        let sizes =
            [size_of_val(&plain::<N>()), size_of_val(&one::<N>()), size_of_val(&two::<N>())];
        [sizes[1] - sizes[0], sizes[2] - sizes[1]]
    }
    println!("each layer adds {:?} bytes", growth::<16>());
    assert_eq!(growth::<16>(), growth::<16384>());
    assert!(growth::<16>().iter().all(|bytes| *bytes < 1024));
}

#[tokio::test]
async fn a_dozen_nested_functions_can_be_spawned() {
    macro_rules! chain {
        ($last:ident) => {
            async fn $last(_: u8) -> Result<String> {
                Ok(locked_now().await)
            }
        };
        ($name:ident $next:ident $($rest:ident)*) => {
            #[locked(keys = "{depth:x}")]
            async fn $name(depth: u8) -> Result<String> {
                $next(depth + 1).await
            }
            chain!($next $($rest)*);
        };
    }
    chain!(f0 f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 end);
    let task = tokio::spawn(batchlock::with_locker(batchlock::Locker::in_memory(), f0(0)));
    assert_eq!(task.await.unwrap().unwrap(), "0 1 2 3 4 5 6 7 8 9 a b");
}
