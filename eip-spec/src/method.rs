//! The method table.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::types::*;

/// Who answers a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Device,
    /// The Session that the envelope's `eip_session` names.
    Session,
}

/// What a Session's ledger keeps of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Nothing. The params have no `context`.
    Exempt,
    /// Its operation id, while it runs.
    Active,
    /// Its result or error and a receipt. The same id and params get the same answer again.
    Replayed,
}

/// What a second delivery of a call does, and so what a host may do when its reply is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    /// Nothing that the first did not.
    Harmless,
    /// Nothing, as long as the ledger knows the first.
    Replayed,
    /// It opens a second Session or transfer. Nobody takes the first one up, so it expires.
    Opens,
    /// It happens twice. The host must not send it again.
    Unsafe,
}

/// The params of a method, apart from their `context`.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const METHOD: Method;
    type Result: Serialize + DeserializeOwned + Send + 'static;
}

macro_rules! methods {
    ($($name:literal $scope:ident $class:ident $repeat:ident $params:ident -> $result:ident;)*) => {
        /// Every method of EIP 0.3, and the `x.` extensions. Each has the name of its params type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Method {
            $(#[doc = concat!("`", $name, "`")] $params,)*
        }

        impl Method {
            pub const ALL: &[Self] = &[$(Self::$params,)*];

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$params),)*
                    _ => None,
                }
            }

            pub const fn name(self) -> &'static str {
                match self { $(Self::$params => $name,)* }
            }

            pub const fn scope(self) -> Scope {
                match self { $(Self::$params => Scope::$scope,)* }
            }

            pub const fn class(self) -> Class {
                match self { $(Self::$params => Class::$class,)* }
            }

            pub const fn repeat(self) -> Repeat {
                match self { $(Self::$params => Repeat::$repeat,)* }
            }

            /// The schemas of the params and of the result.
            #[cfg(test)]
            pub(crate) fn schemas(
                self,
                generator: &mut schemars::SchemaGenerator,
            ) -> [schemars::Schema; 2] {
                match self {$(
                    Self::$params => [
                        <$params as schemars::JsonSchema>::json_schema(generator),
                        generator.subschema_for::<$result>(),
                    ],
                )*}
            }
        }

        $(impl Call for $params {
            const METHOD: Method = Method::$params;
            type Result = $result;
        })*
    };
}

methods! {
    "initialize"                 Device  Exempt   Harmless Initialize -> InitializeResult;
    "device.describe"            Device  Exempt   Harmless DeviceDescribe -> DeviceDescribeResult;
    "device.metrics"             Device  Exempt   Harmless DeviceMetrics -> DeviceMetricsResult;
    "directory.list"             Device  Exempt   Harmless DirectoryList -> DirectoryListResult;
    "session.open"               Device  Exempt   Opens    SessionOpen -> SessionResult;
    "session.attach"             Session Exempt   Harmless SessionAttach -> SessionResult;
    "session.keepalive"          Session Exempt   Harmless SessionKeepalive -> SessionKeepaliveResult;
    "session.close"              Session Exempt   Harmless SessionClose -> SessionCloseResult;
    "egress.update"              Session Exempt   Unsafe   EgressUpdate -> EgressUpdateResult;
    "environment.readiness"      Session Active   Harmless EnvironmentReadiness -> EnvironmentReadinessResult;
    "environment.describe"       Session Active   Harmless EnvironmentDescribe -> SessionResult;
    "operation.cancel"           Session Active   Harmless OperationCancel -> OperationCancelResult;
    "receipt.get"                Session Active   Harmless ReceiptGet -> ReceiptGetResult;
    "port.inspect"               Session Active   Harmless PortInspect -> PortResult;
    "port.wait"                  Session Active   Harmless PortWait -> PortResult;
    "file.stat"                  Session Active   Harmless FileStat -> FileStatResult;
    "file.read_text"             Session Active   Harmless FileReadText -> FileReadTextResult;
    "file.list"                  Session Active   Harmless FileList -> FileListResult;
    "file.find"                  Session Active   Harmless FileFind -> FileListResult;
    "file.search"                Session Active   Harmless FileSearch -> FileSearchResult;
    "file.write_text"            Session Replayed Replayed FileWriteText -> FileWriteTextResult;
    "file.patch_text"            Session Replayed Replayed FilePatchText -> FilePatchTextResult;
    "file.mkdir"                 Session Replayed Replayed FileMkdir -> FileMkdirResult;
    "file.copy"                  Session Replayed Replayed FileCopy -> FileCopyResult;
    "file.move"                  Session Replayed Replayed FileMove -> FileMoveResult;
    "file.remove"                Session Replayed Replayed FileRemove -> FileRemoveResult;
    "file.open_reader"           Session Active   Opens    FileOpenReader -> FileOpenReaderResult;
    "file.close_reader"          Session Active   Harmless FileCloseReader -> FileCloseReaderResult;
    "file.open_writer"           Session Active   Opens    FileOpenWriter -> FileOpenWriterResult;
    "file.abort_writer"          Session Active   Harmless FileAbortWriter -> FileAbortWriterResult;
    "file.commit_writer"         Session Replayed Replayed FileCommitWriter -> FileCommitWriterResult;
    "shell.exec"                 Session Replayed Replayed ShellExec -> ShellExecResult;
    "process.start"              Session Replayed Replayed ProcessStart -> ProcessChangeResult;
    "process.inspect"            Session Active   Harmless ProcessInspect -> ProcessResult;
    "process.wait"               Session Active   Harmless ProcessWait -> ProcessResult;
    "process.write_stdin"        Session Replayed Replayed ProcessWriteStdin -> ProcessWriteStdinResult;
    "process.close_stdin"        Session Replayed Replayed ProcessCloseStdin -> ProcessCloseStdinResult;
    "process.signal"             Session Replayed Replayed ProcessSignal -> ProcessSignalResult;
    "process.kill"               Session Replayed Replayed ProcessKill -> ProcessChangeResult;
    "process.release"            Session Replayed Replayed ProcessRelease -> ReleaseResult;
    "output.read"                Session Active   Harmless OutputRead -> OutputReadResult;
    "output.release"             Session Replayed Replayed OutputRelease -> ReleaseResult;
    "computer.describe"          Session Active   Harmless ComputerDescribe -> ComputerDescribeResult;
    "computer.observe"           Session Active   Opens    ComputerObserve -> ComputerObserveResult;
    "computer.zoom"              Session Active   Opens    ComputerZoom -> ComputerZoomResult;
    "computer.close_observation" Session Active   Harmless ComputerCloseObservation -> FileCloseReaderResult;
    "computer.read_clipboard"    Session Active   Harmless ComputerReadClipboard -> ComputerReadClipboardResult;
    "computer.click"             Session Replayed Replayed ComputerClick -> ComputerActionResult;
    "computer.move"              Session Replayed Replayed ComputerMove -> ComputerActionResult;
    "computer.drag"              Session Replayed Replayed ComputerDrag -> ComputerActionResult;
    "computer.scroll"            Session Replayed Replayed ComputerScroll -> ComputerActionResult;
    "computer.type_text"         Session Replayed Replayed ComputerTypeText -> ComputerActionResult;
    "computer.press_keys"        Session Replayed Replayed ComputerPressKeys -> ComputerActionResult;
    "computer.write_clipboard"   Session Replayed Replayed ComputerWriteClipboard -> ComputerWriteClipboardResult;
    "x.describe"                 Device  Exempt   Harmless XDescribe -> XDescribeResult;
    "x.session.list"             Device  Exempt   Harmless XSessionList -> XSessionListResult;
    "x.session.park"             Session Exempt   Harmless XSessionPark -> XDone;
    "x.process.list"             Session Active   Harmless XProcessList -> XProcessListResult;
    "x.process.start"            Session Replayed Replayed XProcessStart -> ProcessChangeResult;
    "x.process.explain"          Session Active   Harmless XProcessExplain -> XProcessExplainResult;
    "x.output.save"              Session Replayed Replayed XOutputSave -> XOutputSaveResult;
    "x.terminal.resize"          Session Active   Harmless XTerminalResize -> XDone;
    "x.terminal.screen"          Session Active   Harmless XTerminalScreen -> Screen;
    "x.shell.run"                Session Replayed Replayed XShellRun -> XShellRunResult;
    "x.shell.close"              Session Replayed Replayed XShellClose -> XDone;
    "x.watch.open"               Session Replayed Replayed XWatchOpen -> XWatchOpenResult;
    "x.watch.read"               Session Active   Harmless XWatchRead -> XWatchReadResult;
    "x.watch.close"              Session Active   Harmless XWatchClose -> XDone;
    "x.file.find"                Session Active   Harmless XFileFind -> XFileFindResult;
    "x.file.search"              Session Active   Harmless XFileSearch -> XFileSearchResult;
    "x.file.grep"                Session Active   Harmless XFileGrep -> XFileGrepResult;
    "x.port.connect"             Session Active   Unsafe   XPortConnect -> XPortConnectResult;
    "x.archive.open_reader"      Session Active   Opens    XArchiveOpenReader -> XArchiveOpenReaderResult;
    "x.archive.open_writer"      Session Active   Opens    XArchiveOpenWriter -> FileOpenWriterResult;
    "x.file.open_writer"         Session Active   Opens    XFileOpenWriter -> FileOpenWriterResult;
    "x.file.save"                Session Replayed Replayed XFileSave -> XFileSaved;
    "x.file.copy"                Session Replayed Replayed XFileCopy -> XFileSaved;
    "x.file.stat"                Session Active   Harmless XFileStat -> XFileStatResult;
}

impl Method {
    /// Whether this goes beyond EIP 0.3. Extensions never appear in `available_methods`.
    pub fn is_extension(self) -> bool {
        self.name().starts_with("x.")
    }

    /// Whether this keeps a Session alive or gives capacity back, and so must pass when the Session
    /// is saturated.
    pub fn has_reserved_capacity(self) -> bool {
        matches!(
            self,
            Self::SessionAttach
                | Self::SessionKeepalive
                | Self::SessionClose
                | Self::XSessionPark
                | Self::XShellClose
                | Self::XWatchClose
                | Self::OperationCancel
                | Self::ProcessKill
                | Self::ProcessRelease
                | Self::OutputRelease
                | Self::FileAbortWriter
                | Self::FileCloseReader
        )
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
