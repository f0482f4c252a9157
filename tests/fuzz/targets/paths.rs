//! Joining gives a valid path, which joining again leaves alone.

#![no_main]

use eip_spec::DevicePath;

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let base = input.0.parse::<DevicePath>().or_else(|_| "/base".parse()).unwrap();
    if let Ok(joined) = base.join(input.1) {
        assert_eq!(joined.as_str().parse::<DevicePath>().unwrap(), joined);
        assert_eq!(base.join(joined.as_str()).unwrap(), joined);
    }
});
