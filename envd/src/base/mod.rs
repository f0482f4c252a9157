//! What every layer above needs. Nothing here knows a method or a Session.

pub(crate) mod answer;
pub(crate) mod environment;
pub(crate) mod fence;
pub(crate) mod framing;
mod limits;
pub(crate) mod lru;
mod origin;
pub(crate) mod outbox;
pub(crate) mod page;
pub(crate) mod quota;
pub(crate) mod runtime_dir;
pub(crate) mod tasks;
pub(crate) mod threads;

pub(crate) use eip_serving::Caller;

pub(crate) use self::limits::Limits;
pub(crate) use self::origin::Origin;

/// What a handler returns.
pub(crate) type Outcome<T> = Result<T, eip_spec::Error>;

pub(crate) fn now() -> eip_spec::Timestamp {
    std::time::SystemTime::now().into()
}

/// A peer's milliseconds, capped so that adding them to a clock cannot overflow.
pub(crate) fn millis(ms: u64) -> std::time::Duration {
    const THIRTY_YEARS: u64 = 30 * 365 * 86_400_000;
    std::time::Duration::from_millis(ms.min(THIRTY_YEARS))
}

/// A peer's or a setting's count, as far as memory could hold it.
pub(crate) fn size(count: u64) -> usize {
    count.try_into().unwrap_or(usize::MAX)
}
