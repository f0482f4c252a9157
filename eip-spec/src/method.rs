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

/// The params of a method, apart from their `context`.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const METHOD: Method;
    type Result: Serialize + DeserializeOwned + Send + 'static;
}

macro_rules! methods {
    ($($name:literal $scope:ident $class:ident $params:ident -> $result:ident;)*) => {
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
    "initialize"                 Device  Exempt   Initialize -> InitializeResult;
    "device.describe"            Device  Exempt   DeviceDescribe -> DeviceDescribeResult;
    "device.metrics"             Device  Exempt   DeviceMetrics -> DeviceMetricsResult;
    "directory.list"             Device  Exempt   DirectoryList -> DirectoryListResult;
    "session.open"               Device  Exempt   SessionOpen -> SessionResult;
    "session.attach"             Session Exempt   SessionAttach -> SessionResult;
    "session.keepalive"          Session Exempt   SessionKeepalive -> SessionKeepaliveResult;
    "session.close"              Session Exempt   SessionClose -> SessionCloseResult;
    "egress.update"              Session Exempt   EgressUpdate -> EgressUpdateResult;
    "environment.readiness"      Session Active   EnvironmentReadiness -> EnvironmentReadinessResult;
    "environment.describe"       Session Active   EnvironmentDescribe -> SessionResult;
    "operation.cancel"           Session Active   OperationCancel -> OperationCancelResult;
    "receipt.get"                Session Active   ReceiptGet -> ReceiptGetResult;
    "port.inspect"               Session Active   PortInspect -> PortResult;
    "port.wait"                  Session Active   PortWait -> PortResult;
    "file.stat"                  Session Active   FileStat -> FileStatResult;
    "file.read_text"             Session Active   FileReadText -> FileReadTextResult;
    "file.list"                  Session Active   FileList -> FileListResult;
    "file.find"                  Session Active   FileFind -> FileListResult;
    "file.search"                Session Active   FileSearch -> FileSearchResult;
    "file.write_text"            Session Replayed FileWriteText -> FileWriteTextResult;
    "file.patch_text"            Session Replayed FilePatchText -> FilePatchTextResult;
    "file.mkdir"                 Session Replayed FileMkdir -> FileMkdirResult;
    "file.copy"                  Session Replayed FileCopy -> FileCopyResult;
    "file.move"                  Session Replayed FileMove -> FileMoveResult;
    "file.remove"                Session Replayed FileRemove -> FileRemoveResult;
    "file.open_reader"           Session Active   FileOpenReader -> FileOpenReaderResult;
    "file.close_reader"          Session Active   FileCloseReader -> FileCloseReaderResult;
    "file.open_writer"           Session Active   FileOpenWriter -> FileOpenWriterResult;
    "file.abort_writer"          Session Active   FileAbortWriter -> FileAbortWriterResult;
    "file.commit_writer"         Session Replayed FileCommitWriter -> FileCommitWriterResult;
    "shell.exec"                 Session Replayed ShellExec -> ShellExecResult;
    "process.start"              Session Replayed ProcessStart -> ProcessChangeResult;
    "process.inspect"            Session Active   ProcessInspect -> ProcessResult;
    "process.wait"               Session Active   ProcessWait -> ProcessResult;
    "process.write_stdin"        Session Replayed ProcessWriteStdin -> ProcessWriteStdinResult;
    "process.close_stdin"        Session Replayed ProcessCloseStdin -> ProcessCloseStdinResult;
    "process.signal"             Session Replayed ProcessSignal -> ProcessSignalResult;
    "process.kill"               Session Replayed ProcessKill -> ProcessChangeResult;
    "process.release"            Session Replayed ProcessRelease -> ReleaseResult;
    "output.read"                Session Active   OutputRead -> OutputReadResult;
    "output.release"             Session Replayed OutputRelease -> ReleaseResult;
    "computer.describe"          Session Active   ComputerDescribe -> ComputerDescribeResult;
    "computer.observe"           Session Active   ComputerObserve -> ComputerObserveResult;
    "computer.zoom"              Session Active   ComputerZoom -> ComputerZoomResult;
    "computer.close_observation" Session Active   ComputerCloseObservation -> FileCloseReaderResult;
    "computer.read_clipboard"    Session Active   ComputerReadClipboard -> ComputerReadClipboardResult;
    "computer.click"             Session Replayed ComputerClick -> ComputerActionResult;
    "computer.move"              Session Replayed ComputerMove -> ComputerActionResult;
    "computer.drag"              Session Replayed ComputerDrag -> ComputerActionResult;
    "computer.scroll"            Session Replayed ComputerScroll -> ComputerActionResult;
    "computer.type_text"         Session Replayed ComputerTypeText -> ComputerActionResult;
    "computer.press_keys"        Session Replayed ComputerPressKeys -> ComputerActionResult;
    "computer.write_clipboard"   Session Replayed ComputerWriteClipboard -> ComputerWriteClipboardResult;
    "x.describe"                 Device  Exempt   XDescribe -> XDescribeResult;
    "x.session.list"             Device  Exempt   XSessionList -> XSessionListResult;
    "x.session.park"             Session Exempt   XSessionPark -> XDone;
    "x.process.list"             Session Active   XProcessList -> XProcessListResult;
    "x.process.start"            Session Replayed XProcessStart -> ProcessChangeResult;
    "x.process.explain"          Session Active   XProcessExplain -> XProcessExplainResult;
    "x.output.save"              Session Replayed XOutputSave -> XOutputSaveResult;
    "x.terminal.resize"          Session Active   XTerminalResize -> XDone;
    "x.terminal.screen"          Session Active   XTerminalScreen -> Screen;
    "x.shell.run"                Session Replayed XShellRun -> XShellRunResult;
    "x.shell.close"              Session Replayed XShellClose -> XDone;
    "x.watch.open"               Session Replayed XWatchOpen -> XWatchOpenResult;
    "x.watch.read"               Session Active   XWatchRead -> XWatchReadResult;
    "x.watch.close"              Session Active   XWatchClose -> XDone;
    "x.port.connect"             Session Active   XPortConnect -> XPortConnectResult;
    "x.archive.open_reader"      Session Active   XArchiveOpenReader -> XArchiveOpenReaderResult;
    "x.archive.open_writer"      Session Active   XArchiveOpenWriter -> FileOpenWriterResult;
    "x.file.open_writer"         Session Active   XFileOpenWriter -> FileOpenWriterResult;
    "x.file.save"                Session Replayed XFileSave -> XFileSaved;
    "x.file.copy"                Session Replayed XFileCopy -> XFileSaved;
    "x.file.stat"                Session Active   XFileStat -> XFileStatResult;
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
