//! `eip` and `envd` as a person runs them.

mod copying;
mod doctor;
mod files;
mod forward;
mod logs;
mod mcp;
mod reference;
mod rig;
mod run;
mod searches;
mod targets;
