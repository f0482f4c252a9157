//! The log of the `envd` and `eip` programs. The libraries only emit `tracing` events.
//!
//! Only this project's own events are ever written. Those of other crates may quote a request, and with it
//! a token or a file's content.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod file;
mod queue;

use std::fmt::{self, Write as _};
use std::io::IsTerminal;

use tracing::field::Field;
pub use tracing::level_filters::LevelFilter as Level;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

pub use self::file::BoundedFile;
pub use self::queue::Queue;

/// How a record is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One line for a person
    Text,
    /// One object on each line
    Json,
}

/// Which records are written.
#[derive(Clone, Debug)]
pub struct Filter(Targets);

impl Filter {
    /// The `level` that was given, or else what `RUST_LOG` makes of the `usual` one.
    pub fn chosen(level: Option<Level>, usual: Level) -> Self {
        let directives = std::env::var("RUST_LOG").unwrap_or_default();
        level.map_or_else(|| Self::from_directives(&directives, usual), Into::into)
    }

    /// Takes the directives of `RUST_LOG`, as in `warn,eip_envd::server=debug`. What they leave open, or
    /// say in a form that is meant for another program, is at the `usual` level.
    fn from_directives(directives: &str, usual: Level) -> Self {
        let mut targets = Targets::new().with_default(usual);
        for directive in directives.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            if let Ok(parsed) = directive.parse::<Targets>() {
                targets = parsed.default_level().into_iter().fold(targets, Targets::with_default);
                targets = targets.with_targets(parsed);
            }
        }
        Self(targets)
    }
}

impl From<Level> for Filter {
    fn from(level: Level) -> Self {
        Self(Targets::new().with_default(level))
    }
}

/// Writes each record to stderr, and waits for that.
pub fn to_stderr(filter: impl Into<Filter>, format: Format) {
    start(filter.into(), format, std::io::stderr);
}

/// Hands each record to `queue`, and never waits.
pub fn to_queue(filter: Filter, format: Format, queue: Queue) {
    start(filter, format, move || queue.clone());
}

/// The log of a server: on stderr by way of a queue, as text on a terminal and as JSON elsewhere. Without a
/// `level`, it goes by `RUST_LOG`, and else is at `info`.
pub fn for_server(level: Option<Level>, format: Option<Format>) -> Queue {
    let usual = if std::io::stderr().is_terminal() { Format::Text } else { Format::Json };
    let queue = Queue::new(std::io::stderr());
    to_queue(Filter::chosen(level, Level::INFO), format.unwrap_or(usual), queue.clone());
    queue
}

/// Gives each warning and error to `listener`, as a sentence, and writes nothing else.
pub fn pass_warnings_to(listener: impl Fn(&str) + Send + Sync + 'static) {
    install(Level::WARN.into(), Sentences(Box::new(listener)).boxed());
}

fn start(
    filter: Filter,
    format: Format,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) {
    let writer = tracing_subscriber::fmt::writer::BoxMakeWriter::new(writer);
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let layer = layer.log_internal_errors(false);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).with_current_span(false).boxed(),
    };
    install(filter, layer);
}

fn install(Filter(targets): Filter, layer: Box<dyn Layer<Registry> + Send + Sync>) {
    let ours = filter_fn(|site| ["eip", "envd"].iter().any(|it| site.target().starts_with(it)));
    // It fails only in a program that has a log of its own already.
    _ = tracing::subscriber::set_global_default(
        Registry::default().with(layer).with(ours).with(targets),
    );
}

struct Sentences(Box<dyn Fn(&str) + Send + Sync>);

impl<S: Subscriber> Layer<S> for Sentences {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut sentence = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let joint = match field.name() {
                "message" => "",
                "cause" | "error" | "path" => ": ",
                _ => return,
            };
            // A string takes every write.
            _ = write!(sentence, "{joint}{value:?}");
        });
        self.0(&sentence);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_for_another_program_leave_the_usual_level() {
        let enables = |directives, level| {
            Filter::from_directives(directives, Level::INFO)
                .0
                .would_enable("eip_envd::server", &level)
        };
        for directives in ["", "my_app=trace", "[span{a=1}]=debug", "a=b=c"] {
            assert!(enables(directives, tracing::Level::INFO), "{directives}");
            assert!(!enables(directives, tracing::Level::DEBUG), "{directives}");
        }
        for directives in ["DEBUG", "warn, eip_envd=debug", "a=b=c,trace"] {
            assert!(enables(directives, tracing::Level::DEBUG), "{directives}");
        }
        assert!(!enables("off", tracing::Level::ERROR));
    }
}
