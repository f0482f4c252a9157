//! The client against a real engine, over every carrier, through a relay that can fail.

mod commands;
mod distance;
mod faulty;
mod files;
mod lost_replies;
mod recovery;
mod relay;
mod relaying;
mod rig;
mod saving;
mod searches;
mod sessions;
mod tools;
