//! Facts about this machine.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use eip_spec::types::{Identity, OperatingSystem, SystemInfo};

pub(crate) fn identity() -> Identity {
    Identity::new(nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw())
}

/// A line of `/etc/passwd`. Not through `getpwuid`, which loads libraries that a static program cannot use.
#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) home: String,
    pub(crate) shell: String,
}

impl Account {
    pub(crate) fn of(uid: u32) -> Option<Self> {
        Self::all().find(|account| account.uid == uid)
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::all().find(|account| account.name == name)
    }

    fn all() -> impl Iterator<Item = Self> {
        table("/etc/passwd").into_iter().filter_map(|row| {
            let [name, _, uid, gid, _, home, shell] = row.try_into().ok()?;
            Some(Self { name, uid: uid.parse().ok()?, gid: gid.parse().ok()?, home, shell })
        })
    }

    pub(crate) fn groups(&self) -> Vec<u32> {
        let groups = table("/etc/group").into_iter().filter_map(|row| match &row[..] {
            [_, _, id, members] if members.split(',').any(|member| member == self.name) => {
                id.parse::<u32>().ok()
            }
            _ => None,
        });
        groups.collect()
    }
}

pub(crate) fn group_named(name: &str) -> Option<u32> {
    table("/etc/group").into_iter().find_map(|row| match &row[..] {
        [found, _, id, _] if found == name => id.parse().ok(),
        _ => None,
    })
}

fn table(path: &str) -> Vec<Vec<String>> {
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .lines()
        .map(|row| row.split(':').map(String::from).collect())
        .collect()
}

pub(crate) fn home_directory() -> Option<std::path::PathBuf> {
    Some(Account::of(identity().uid)?.home).filter(|home| home.starts_with('/')).map(Into::into)
}

pub(crate) fn system_info() -> &'static SystemInfo {
    static INFO: LazyLock<SystemInfo> = LazyLock::new(|| {
        let kernel = nix::sys::utsname::uname().ok();
        SystemInfo {
            os: OperatingSystem::Linux,
            os_version: field_of("/etc/os-release", "PRETTY_NAME", '='),
            kernel_version: kernel.and_then(|kernel| kernel.release().to_str().map(String::from)),
            architecture: Some(std::env::consts::ARCH.into()),
            cpu_model: field_of("/proc/cpuinfo", "model name", ':'),
        }
    });
    &INFO
}

/// Looks at the start of the file only: the kernel takes long to describe every processor.
fn field_of(path: &str, name: &str, separator: char) -> Option<String> {
    let lines = BufReader::new(File::open(path).ok()?.take(1024)).lines();
    lines.map_while(Result::ok).find_map(|line| {
        let (_, value) = line.split_once(separator).filter(|(key, _)| key.trim() == name)?;
        Some(value.trim().trim_matches('"').chars().take(256).collect())
    })
}

/// Whether a TCP socket listens on a loopback or wildcard address. It makes no connection.
pub(crate) fn has_local_listener(port: u16) -> io::Result<bool> {
    const LISTEN: &str = "0A";
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let file = match File::open(table) {
            // A kernel without IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => break,
            file => file?,
        };
        for row in BufReader::new(file).lines().skip(1) {
            let row = row?;
            let mut columns = row.split_ascii_whitespace();
            if let (Some(local), Some(LISTEN)) = (columns.nth(1), columns.nth(1))
                && let Some((address, found)) = parse_endpoint(local)
                && found == port
                && (address.is_loopback() || address.is_unspecified())
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The kernel prints an address as 32-bit words in host order.
fn parse_endpoint(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for word in words.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => Ipv4Addr::from(four).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?))
}
