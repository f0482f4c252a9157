//! `eip` and `envd` as a person runs them.

mod access;
mod checkpoints;
mod copying;
mod doctor;
mod exec;
mod files;
mod forward;
mod hub;
mod logs;
mod mcp;
mod names;
mod operating;
mod reference;
mod rig;
mod run;
mod searches;
mod targets;
