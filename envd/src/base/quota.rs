//! What Sessions hold, counted against their own limits and the Device's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eip_spec::{Error, ErrorType, Scope};

use crate::base::Limits;
use crate::sys::Shared;

macro_rules! resources {
    ($($resource:ident: $session:ident, $device:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Resource {
            $($resource,)*
            /// The answers that a ledger stores.
            LedgerBytes,
            /// Output that is small enough to stay off the disk.
            OutputMemory,
            /// Borrowed for a call or a transfer, and perhaps never given back.
            Threads,
        }

        impl Resource {
            const ALL: &[Self] = &[$(Self::$resource,)* Self::LedgerBytes, Self::OutputMemory, Self::Threads];

            /// The name and the value of this resource's limit.
            fn limit(self, scope: Scope, limits: &Limits) -> (&'static str, u64) {
                let ledger = limits.max_output_preview_bytes.saturating_mul(8).max(16 << 20);
                // Each call may borrow one, and each transfer two.
                let threads = (limits.max_concurrent_file_transfers.saturating_mul(2))
                    .saturating_add(limits.max_concurrent_operations);
                match (self, scope) {
                    $(
                        (Self::$resource, Scope::Session) => (stringify!($session), limits.$session),
                        (Self::$resource, Scope::Device) => (stringify!($device), limits.$device),
                    )*
                    (Self::LedgerBytes, Scope::Session) => ("ledger bytes", ledger),
                    (Self::LedgerBytes, Scope::Device) => ("ledger bytes", ledger.saturating_mul(4)),
                    (Self::OutputMemory, _) => ("output in memory", 1 << 20),
                    (Self::Threads, Scope::Session) => ("threads", threads),
                    (Self::Threads, Scope::Device) => ("threads", threads.saturating_mul(16)),
                }
            }
        }
    };
}

resources! {
    Operations: max_concurrent_operations, max_device_concurrent_operations;
    OperationsApart: max_concurrent_operations, max_device_concurrent_operations;
    OperationRecords: max_operation_records, max_device_operation_records;
    Processes: max_processes, max_device_processes;
    ProcessRecords: max_process_records, max_device_process_records;
    SpoolBytes: max_spool_bytes, max_device_spool_bytes;
    SpoolObjects: max_spool_objects, max_device_spool_objects;
    Transfers: max_concurrent_file_transfers, max_device_file_transfers;
    TransferRecords: max_file_transfer_records, max_device_file_transfer_records;
    Tunnels: max_tunnels, max_device_tunnels;
    Terminals: max_terminals, max_device_terminals;
    Shells: max_shells, max_device_shells;
    Watches: max_watches, max_device_watches;
    StagedBytes: max_staged_file_bytes, max_device_staged_file_bytes;
    StagedObjects: max_staged_file_objects, max_device_staged_file_objects;
}

/// The holdings of the Device, or of one Session within it.
#[derive(Debug)]
pub(crate) struct Account {
    used: Counters,
    limits: Arc<Limits>,
    device: Option<Arc<Account>>,
}

#[derive(Debug)]
enum Counters {
    Own([AtomicU64; Resource::ALL.len()]),
    /// With a worker, which charges them itself.
    Shared(Shared),
}

impl Counters {
    fn new(shared: Option<Shared>) -> Self {
        shared.map_or_else(|| Self::Own(Default::default()), Self::Shared)
    }

    fn of(&self, resource: Resource) -> &AtomicU64 {
        match self {
            Self::Own(counters) => &counters[resource as usize],
            Self::Shared(counters) => &counters[resource as usize],
        }
    }

    /// It saturates, because a worker may be killed between its two counts.
    fn give_back(&self, resource: Resource, amount: u64) {
        // The closure never refuses.
        _ = self
            .of(resource)
            .fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(amount)));
    }
}

/// A call's `context` is what asks for a place among those in flight.
const OVERLOAD_FIELD: &str = "context";

/// Whether this says that too many calls are in flight.
pub(crate) fn is_overload(error: &Error) -> bool {
    error.kind() == ErrorType::Busy && error.data.field.as_deref() == Some(OVERLOAD_FIELD)
}

/// A limit that a charge would have passed.
#[derive(Debug)]
pub(crate) struct Exhausted {
    pub(crate) scope: Scope,
    resource: Resource,
    setting: &'static str,
    limit: u64,
}

impl Exhausted {
    pub(crate) fn into_error(self, kind: ErrorType) -> Error {
        let Self { scope, resource, setting, limit } = self;
        let error =
            Error::new(kind, format!("the {scope:?} is at its limit of {limit} ({setting})"));
        if resource == Resource::Operations { error.with_field(OVERLOAD_FIELD) } else { error }
    }
}

impl From<Exhausted> for Error {
    fn from(exhausted: Exhausted) -> Self {
        exhausted.into_error(ErrorType::Busy)
    }
}

impl Account {
    pub(crate) fn for_device(limits: Limits, shared: Option<Shared>) -> Arc<Self> {
        Arc::new(Self { used: Counters::new(shared), limits: limits.into(), device: None })
    }

    pub(crate) fn for_session(device: &Arc<Self>, shared: Option<Shared>) -> Arc<Self> {
        let limits = device.limits.clone();
        Arc::new(Self { used: Counters::new(shared), limits, device: Some(device.clone()) })
    }

    pub(crate) fn shared(&self) -> Option<&Shared> {
        match &self.used {
            Counters::Own(_) => None,
            Counters::Shared(shared) => Some(shared),
        }
    }

    /// Gives back to the Device what an ended worker did not.
    pub(crate) fn write_off(&self) {
        for &resource in Resource::ALL {
            let left = self.used.of(resource).swap(0, Relaxed);
            self.device.iter().for_each(|device| device.used.give_back(resource, left));
        }
    }

    pub(crate) fn used(&self, resource: Resource) -> u64 {
        self.used.of(resource).load(Relaxed)
    }

    pub(crate) fn charge(
        self: &Arc<Self>,
        resource: Resource,
        amount: u64,
    ) -> Result<Charge, Exhausted> {
        self.take(resource, amount)?;
        Ok(Charge { account: self.clone(), resource, amount })
    }

    /// Charges past any limit, for what must be held regardless.
    pub(crate) fn overdraw(self: &Arc<Self>, resource: Resource, amount: u64) -> Charge {
        for account in self.with_device() {
            account.used.of(resource).fetch_add(amount, Relaxed);
        }
        Charge { account: self.clone(), resource, amount }
    }

    fn with_device(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.device.as_deref())
    }

    fn take(&self, resource: Resource, amount: u64) -> Result<(), Exhausted> {
        let scope = if self.device.is_some() { Scope::Session } else { Scope::Device };
        let (setting, limit) = resource.limit(scope, &self.limits);
        let used = self.used.of(resource);
        used.fetch_update(Relaxed, Relaxed, |used| {
            used.checked_add(amount).filter(|&sum| sum <= limit)
        })
        .map_err(|_| Exhausted { scope, resource, setting, limit })?;
        let Some(device) = &self.device else { return Ok(()) };
        // The earlier count is not needed.
        device.take(resource, amount).inspect_err(|_| _ = used.fetch_sub(amount, Relaxed))
    }
}

/// An amount of a resource, given back on drop.
#[derive(Debug)]
pub(crate) struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    pub(crate) fn grow(&mut self, amount: u64) -> Result<(), Exhausted> {
        self.account.take(self.resource, amount)?;
        self.amount += amount;
        Ok(())
    }

    /// Takes over another charge of the same account and resource.
    pub(crate) fn absorb(&mut self, mut other: Self) {
        self.amount += std::mem::take(&mut other.amount);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for account in self.account.with_device() {
            account.used.give_back(self.resource, self.amount);
        }
    }
}
