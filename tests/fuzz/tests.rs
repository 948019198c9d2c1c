//! Replays the kept inputs. Only those named `refused-*` may stop short of their property's end.

use std::fs;
use std::path::Path;

fn replay(target: &str, property: fn(&[u8]) -> Option<()>) {
    let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/inputs");
    let mut accepted = 0;
    for file in fs::read_dir(inputs.join(target)).unwrap() {
        let file = file.unwrap();
        let name = file.file_name().into_string().unwrap();
        println!("replaying {target}/{name}");
        let outcome = property(&fs::read(file.path()).unwrap());
        assert_eq!(outcome.is_none(), name.starts_with("refused-"), "{name}");
        accepted += usize::from(outcome.is_some());
    }
    assert!(accepted > 0);
}

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            replay(stringify!($target), super::$target);
        }
    )*};
}

replay!(
    audit, dns, gateway, git, graphql, http1, mask, matching, mcp, pack, policy, postgres, sigv4,
    socks, target, usage
);
