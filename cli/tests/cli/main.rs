//! `eip` and `envd` as a person runs them.

mod copying;
mod files;
mod forward;
mod mcp;
mod rig;
mod run;
mod searches;
mod targets;
