//! The library on real folders.

mod history;
mod mishaps;
mod random;
mod rig;
mod sync;
