//! Drives the real `envd` binary with raw JSON and raw frames.

mod commands;
mod files;
mod http;
mod launch;
mod ledger;
mod lifecycle;
mod listings;
mod output;
mod rig;
mod transfers;
mod trees;
mod websocket;
