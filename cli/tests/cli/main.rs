//! `eip` and `envd` as a person runs them.

mod copying;
mod files;
mod rig;
mod run;
mod targets;
