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

/// What a call does to the Device. A read-only token and the audit log go by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It reads, or tends what its Session has already.
    Looks,
    /// It opens a download.
    Fetches,
    Changes,
    /// It starts a command, a tunnel, or a Session as another user.
    Starts,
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

/// How long an answer may take, and so what a host may conclude from silence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// The daemon has nothing to wait for.
    Prompt,
    /// As long as its work takes.
    Works,
    /// Until something happens.
    Waits,
}

/// What becomes of a call when its Session has as many in flight as it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    Refused,
    /// It keeps the Session alive, or gives capacity back.
    Passes,
    /// It goes with another call, whose place it must not take. So it is counted apart.
    Apart,
}

/// What a Device must have in order to offer a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Needs {
    Nothing,
    /// A DNS server of its own.
    Catcher,
    Commands,
    Desktop,
    /// Leave to list folders outside a Session.
    Discovery,
    /// Control of the network.
    Egress,
    /// A log file of its own.
    Log,
    Monitoring,
    /// A life beyond its connection.
    Parking,
    /// A store of checkpoints.
    Store,
    /// Full control, and no boundary that another user would undo.
    Users,
}

/// The params of a method, apart from their `context`.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const METHOD: Method;
    type Result: Serialize + DeserializeOwned + Send + 'static;
}

macro_rules! methods {
    ($(
        $name:literal $scope:ident $effect:ident $class:ident $repeat:ident $pace:ident $full:ident $needs:ident
        $params:ident -> $result:ident;
    )*) => {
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

            pub const fn effect(self) -> Effect {
                match self { $(Self::$params => Effect::$effect,)* }
            }

            pub const fn class(self) -> Class {
                match self { $(Self::$params => Class::$class,)* }
            }

            pub const fn repeat(self) -> Repeat {
                match self { $(Self::$params => Repeat::$repeat,)* }
            }

            pub const fn pace(self) -> Pace {
                match self { $(Self::$params => Pace::$pace,)* }
            }

            pub const fn when_full(self) -> WhenFull {
                match self { $(Self::$params => WhenFull::$full,)* }
            }

            pub const fn needs(self) -> Needs {
                match self { $(Self::$params => Needs::$needs,)* }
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
    // Name                      Scope   Effect  Class    Repeat   Pace   If full Needs      Params and result
    "initialize"                 Device  Looks   Exempt   Harmless Prompt Refused Nothing    Initialize -> InitializeResult;
    "device.describe"            Device  Looks   Exempt   Harmless Prompt Refused Nothing    DeviceDescribe -> DeviceDescribeResult;
    "device.metrics"             Device  Looks   Exempt   Harmless Prompt Refused Monitoring DeviceMetrics -> DeviceMetricsResult;
    "directory.list"             Device  Looks   Exempt   Harmless Works  Refused Discovery  DirectoryList -> DirectoryListResult;
    "session.open"               Device  Looks   Exempt   Opens    Prompt Refused Nothing    SessionOpen -> SessionResult;
    "session.attach"             Session Looks   Exempt   Harmless Prompt Passes  Nothing    SessionAttach -> SessionResult;
    "session.keepalive"          Session Looks   Exempt   Harmless Prompt Passes  Nothing    SessionKeepalive -> SessionKeepaliveResult;
    "session.close"              Session Looks   Exempt   Harmless Prompt Passes  Nothing    SessionClose -> SessionCloseResult;
    "egress.update"              Session Changes Exempt   Unsafe   Works  Refused Egress     EgressUpdate -> EgressUpdateResult;
    "environment.readiness"      Session Looks   Active   Harmless Prompt Refused Nothing    EnvironmentReadiness -> EnvironmentReadinessResult;
    "environment.describe"       Session Looks   Active   Harmless Works  Refused Nothing    EnvironmentDescribe -> SessionResult;
    "operation.cancel"           Session Looks   Active   Harmless Works  Passes  Nothing    OperationCancel -> OperationCancelResult;
    "receipt.get"                Session Looks   Active   Harmless Works  Refused Nothing    ReceiptGet -> ReceiptGetResult;
    "port.inspect"               Session Looks   Active   Harmless Works  Refused Nothing    PortInspect -> PortResult;
    "port.wait"                  Session Looks   Active   Harmless Waits  Refused Nothing    PortWait -> PortResult;
    "file.stat"                  Session Looks   Active   Harmless Works  Refused Nothing    FileStat -> FileStatResult;
    "file.read_text"             Session Looks   Active   Harmless Works  Refused Nothing    FileReadText -> FileReadTextResult;
    "file.list"                  Session Looks   Active   Harmless Works  Refused Nothing    FileList -> FileListResult;
    "file.find"                  Session Looks   Active   Harmless Works  Refused Nothing    FileFind -> FileListResult;
    "file.search"                Session Looks   Active   Harmless Works  Refused Nothing    FileSearch -> FileSearchResult;
    "file.write_text"            Session Changes Replayed Replayed Works  Refused Nothing    FileWriteText -> FileWriteTextResult;
    "file.patch_text"            Session Changes Replayed Replayed Works  Refused Nothing    FilePatchText -> FilePatchTextResult;
    "file.mkdir"                 Session Changes Replayed Replayed Works  Refused Nothing    FileMkdir -> FileMkdirResult;
    "file.copy"                  Session Changes Replayed Replayed Works  Refused Nothing    FileCopy -> FileCopyResult;
    "file.move"                  Session Changes Replayed Replayed Works  Refused Nothing    FileMove -> FileMoveResult;
    "file.remove"                Session Changes Replayed Replayed Works  Refused Nothing    FileRemove -> FileRemoveResult;
    "file.open_reader"           Session Fetches Active   Opens    Works  Refused Nothing    FileOpenReader -> FileOpenReaderResult;
    "file.close_reader"          Session Looks   Active   Harmless Works  Passes  Nothing    FileCloseReader -> FileCloseReaderResult;
    "file.open_writer"           Session Changes Active   Opens    Works  Refused Nothing    FileOpenWriter -> FileOpenWriterResult;
    "file.abort_writer"          Session Looks   Active   Harmless Works  Passes  Nothing    FileAbortWriter -> FileAbortWriterResult;
    "file.commit_writer"         Session Changes Replayed Replayed Works  Refused Nothing    FileCommitWriter -> FileCommitWriterResult;
    "shell.exec"                 Session Starts  Replayed Replayed Works  Refused Commands   ShellExec -> ShellExecResult;
    "process.start"              Session Starts  Replayed Replayed Works  Refused Commands   ProcessStart -> ProcessChangeResult;
    "process.inspect"            Session Looks   Active   Harmless Works  Refused Commands   ProcessInspect -> ProcessResult;
    "process.wait"               Session Looks   Active   Harmless Waits  Refused Commands   ProcessWait -> ProcessResult;
    "process.write_stdin"        Session Looks   Replayed Replayed Works  Refused Commands   ProcessWriteStdin -> ProcessWriteStdinResult;
    "process.close_stdin"        Session Looks   Replayed Replayed Works  Refused Commands   ProcessCloseStdin -> ProcessCloseStdinResult;
    "process.signal"             Session Changes Replayed Replayed Works  Refused Commands   ProcessSignal -> ProcessSignalResult;
    "process.kill"               Session Changes Replayed Replayed Works  Passes  Commands   ProcessKill -> ProcessChangeResult;
    "process.release"            Session Looks   Replayed Replayed Works  Passes  Commands   ProcessRelease -> ReleaseResult;
    "output.read"                Session Looks   Active   Harmless Waits  Refused Commands   OutputRead -> OutputReadResult;
    "output.release"             Session Looks   Replayed Replayed Works  Passes  Commands   OutputRelease -> ReleaseResult;
    "computer.describe"          Session Looks   Active   Harmless Works  Refused Desktop    ComputerDescribe -> ComputerDescribeResult;
    "computer.observe"           Session Looks   Active   Opens    Works  Refused Desktop    ComputerObserve -> ComputerObserveResult;
    "computer.zoom"              Session Looks   Active   Opens    Works  Refused Desktop    ComputerZoom -> ComputerZoomResult;
    "computer.close_observation" Session Looks   Active   Harmless Works  Refused Desktop    ComputerCloseObservation -> FileCloseReaderResult;
    "computer.read_clipboard"    Session Looks   Active   Harmless Works  Refused Desktop    ComputerReadClipboard -> ComputerReadClipboardResult;
    "computer.click"             Session Changes Replayed Replayed Works  Refused Desktop    ComputerClick -> ComputerActionResult;
    "computer.move"              Session Changes Replayed Replayed Works  Refused Desktop    ComputerMove -> ComputerActionResult;
    "computer.drag"              Session Changes Replayed Replayed Works  Refused Desktop    ComputerDrag -> ComputerActionResult;
    "computer.scroll"            Session Changes Replayed Replayed Works  Refused Desktop    ComputerScroll -> ComputerActionResult;
    "computer.type_text"         Session Changes Replayed Replayed Works  Refused Desktop    ComputerTypeText -> ComputerActionResult;
    "computer.press_keys"        Session Changes Replayed Replayed Works  Refused Desktop    ComputerPressKeys -> ComputerActionResult;
    "computer.write_clipboard"   Session Changes Replayed Replayed Works  Refused Desktop    ComputerWriteClipboard -> ComputerWriteClipboardResult;
    "x.describe"                 Device  Looks   Exempt   Harmless Prompt Refused Nothing    XDescribe -> XDescribeResult;
    "x.log.read"                 Device  Looks   Exempt   Harmless Works  Refused Log        XLogRead -> XLogReadResult;
    "x.session.open"             Device  Starts  Exempt   Opens    Prompt Refused Users      XSessionOpen -> SessionResult;
    "x.session.list"             Device  Looks   Exempt   Harmless Prompt Refused Parking    XSessionList -> XSessionListResult;
    "x.device.cgroup"            Device  Looks   Exempt   Harmless Works  Refused Nothing    XDeviceCgroup -> XDeviceCgroupResult;
    "x.session.survey"           Device  Looks   Exempt   Harmless Works  Refused Nothing    XSessionSurvey -> XSessionSurveyResult;
    "x.session.end"              Device  Changes Exempt   Harmless Works  Passes  Nothing    XSessionEnd -> XSessionEndResult;
    "x.session.park"             Session Changes Exempt   Harmless Prompt Passes  Parking    XSessionPark -> XDone;
    "x.process.list"             Session Looks   Active   Harmless Works  Refused Commands   XProcessList -> XProcessListResult;
    "x.process.start"            Session Starts  Replayed Replayed Works  Refused Commands   XProcessStart -> ProcessChangeResult;
    "x.process.follow"           Session Looks   Active   Harmless Waits  Apart   Commands   XProcessFollow -> ProcessResult;
    "x.process.open_stdin"       Session Looks   Active   Opens    Works  Refused Commands   XProcessOpenStdin -> XProcessOpenStdinResult;
    "x.process.explain"          Session Looks   Active   Harmless Works  Refused Commands   XProcessExplain -> XProcessExplainResult;
    "x.output.open_reader"       Session Looks   Active   Opens    Works  Refused Commands   XOutputOpenReader -> XOutputOpenReaderResult;
    "x.output.save"              Session Changes Replayed Replayed Works  Refused Commands   XOutputSave -> XOutputSaveResult;
    "x.terminal.resize"          Session Looks   Active   Harmless Works  Refused Commands   XTerminalResize -> XDone;
    "x.terminal.screen"          Session Looks   Active   Harmless Works  Refused Commands   XTerminalScreen -> Screen;
    "x.shell.run"                Session Starts  Replayed Replayed Works  Refused Commands   XShellRun -> XShellRunResult;
    "x.shell.close"              Session Looks   Replayed Replayed Works  Passes  Commands   XShellClose -> XDone;
    "x.watch.open"               Session Looks   Replayed Replayed Works  Refused Nothing    XWatchOpen -> XWatchOpenResult;
    "x.watch.read"               Session Looks   Active   Harmless Waits  Refused Nothing    XWatchRead -> XWatchReadResult;
    "x.watch.close"              Session Looks   Active   Harmless Works  Passes  Nothing    XWatchClose -> XDone;
    "x.file.find"                Session Looks   Active   Harmless Works  Refused Nothing    XFileFind -> XFileFindResult;
    "x.file.search"              Session Looks   Active   Harmless Works  Refused Nothing    XFileSearch -> XFileSearchResult;
    "x.file.grep"                Session Looks   Active   Harmless Works  Refused Nothing    XFileGrep -> XFileGrepResult;
    "x.port.connect"             Session Starts  Replayed Replayed Works  Refused Nothing    XPortConnect -> XPortConnectResult;
    "x.port.listen"              Session Starts  Replayed Replayed Works  Refused Nothing    XPortListen -> XPortListenResult;
    "x.port.catch"               Session Starts  Replayed Replayed Works  Refused Catcher    XPortCatch -> XPortListenResult;
    "x.port.missed"              Session Looks   Active   Harmless Works  Refused Catcher    XPortMissed -> XPortMissedResult;
    "x.port.accept"              Session Looks   Replayed Replayed Waits  Refused Nothing    XPortAccept -> XPortAcceptResult;
    "x.port.close"               Session Looks   Active   Harmless Works  Passes  Nothing    XPortClose -> XDone;
    "x.egress.notices"           Session Looks   Exempt   Harmless Prompt Passes  Egress     XEgressNotices -> XEgressNoticesResult;
    "x.transfer.end"             Session Looks   Active   Harmless Works  Passes  Nothing    XTransferEnd -> XDone;
    "x.archive.open_reader"      Session Fetches Active   Opens    Works  Refused Nothing    XArchiveOpenReader -> XArchiveOpenReaderResult;
    "x.archive.open_writer"      Session Changes Active   Opens    Works  Refused Nothing    XArchiveOpenWriter -> FileOpenWriterResult;
    "x.file.open_writer"         Session Changes Active   Opens    Works  Refused Nothing    XFileOpenWriter -> FileOpenWriterResult;
    "x.file.save"                Session Changes Replayed Replayed Works  Refused Nothing    XFileSave -> XFileSaved;
    "x.file.copy"                Session Changes Replayed Replayed Works  Refused Nothing    XFileCopy -> XFileSaved;
    "x.file.stat"                Session Looks   Active   Harmless Works  Refused Nothing    XFileStat -> XFileStatResult;
    "x.checkpoint.create"        Session Changes Replayed Replayed Works  Refused Store      XCheckpointCreate -> XCheckpointSaved;
    "x.checkpoint.list"          Session Looks   Active   Harmless Works  Refused Store      XCheckpointList -> XCheckpointListResult;
    "x.checkpoint.delete"        Session Changes Replayed Replayed Works  Refused Store      XCheckpointDelete -> XDone;
    "x.checkpoint.diff"          Session Fetches Active   Harmless Works  Refused Store      XCheckpointDiff -> XCheckpointDiffResult;
    "x.checkpoint.restore"       Session Changes Replayed Replayed Works  Refused Store      XCheckpointRestore -> XReported;
    "x.checkpoint.export"        Session Fetches Active   Harmless Works  Refused Store      XCheckpointExport -> XPacked;
    "x.checkpoint.import"        Session Changes Replayed Replayed Works  Refused Store      XCheckpointImport -> XCheckpointSaved;
    "x.checkpoint.progress"      Session Looks   Active   Harmless Works  Refused Store      XCheckpointProgress -> XCheckpointProgressResult;
    "x.sync.list"                Session Looks   Active   Harmless Works  Refused Store      XSyncList -> XPacked;
    "x.sync.fetch"               Session Fetches Replayed Replayed Works  Refused Store      XSyncFetch -> XPacked;
    "x.sync.apply"               Session Changes Replayed Replayed Works  Refused Store      XSyncApply -> XReported;
    "x.parcel.open_reader"       Session Looks   Active   Opens    Works  Refused Store      XParcelOpenReader -> FileOpenReaderResult;
    "x.parcel.open_writer"       Session Changes Active   Opens    Works  Refused Store      XParcelOpenWriter -> FileOpenWriterResult;
    "x.parcel.release"           Session Looks   Active   Harmless Works  Passes  Store      XParcelRelease -> XDone;
}

impl Method {
    /// Whether this goes beyond EIP 0.3. Extensions never appear in `available_methods`.
    pub fn is_extension(self) -> bool {
        self.name().starts_with("x.")
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
