//! The guest's DNS. It forwards no query, and gives each name an address that leads to the gateway.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::host;

/// The stand-ins are `127.64.0.0/10`, less its ends.
const FIRST: u32 = Ipv4Addr::new(127, 64, 0, 1).to_bits();
const LAST: u32 = Ipv4Addr::new(127, 127, 255, 254).to_bits();
const TTL_SECONDS: u32 = 30;

/// The names that have been asked for lately, and their stand-in addresses.
#[derive(Debug)]
pub struct Names {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    /// Oldest first.
    order: VecDeque<Ipv4Addr>,
    next: u32,
    most: usize,
}

impl Names {
    /// Where a guest sends its queries.
    pub const SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

    /// Beyond `most` names, it forgets the oldest.
    pub fn new(most: usize) -> Self {
        let (addresses, names) = Default::default();
        // A process may remember an address from an earlier table.
        let next = FIRST + getrandom::u32().unwrap_or_default() % (LAST - FIRST);
        Self { addresses, names, order: VecDeque::new(), next, most }
    }

    /// The name that an address stands for.
    pub(crate) fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.names.get(&address).map(String::as_str)
    }

    /// Whether a name still has its stand-in.
    pub fn has(&self, name: &str) -> bool {
        self.addresses.contains_key(name)
    }

    /// The stand-in for a name.
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if let Some(&address) = self.addresses.get(name) {
            return address;
        }
        if self.order.len() >= self.most
            && let Some(oldest) = self.order.pop_front().and_then(|it| self.names.remove(&it))
        {
            self.addresses.remove(&oldest);
        }
        let address = Ipv4Addr::from_bits(self.next);
        self.next = if self.next == LAST { FIRST } else { self.next + 1 };
        self.addresses.insert(name.into(), address);
        self.names.insert(address, name.into());
        self.order.push_back(address);
        address
    }

    /// The reply to a query, unless it is none. A name for which `resolve` has no address does not exist.
    pub fn answer(query: &[u8], resolve: impl FnOnce(&str) -> Option<Ipv4Addr>) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [question] = &query.questions[..] else { return None };
        if query.has_flags(PacketFlag::RESPONSE) || query.opcode() != OPCODE::StandardQuery {
            return None;
        }
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        // Other kinds of record are never there, and asking for one is no attempt to connect.
        if matches!(question.qtype, QTYPE::TYPE(TYPE::A | TYPE::AAAA)) {
            match host::name(&question.qname.to_string()).ok().and_then(|name| resolve(&name)) {
                None => *reply.rcode_mut() = RCODE::NameError,
                Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                    let (name, data) = (question.qname.clone(), RData::A(address.into()));
                    reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, data));
                }
                Some(_) => {}
            }
        }
        reply.build_bytes_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forgotten_address_leads_to_no_other_name() {
        let mut names = Names::new(2);
        let [a, b, c] = ["a", "b", "c"].map(|name| names.address_of(name));
        assert_eq!([a, b, c].map(|it| names.name_of(it)), [None, Some("b"), Some("c")]);
        assert_eq!(names.address_of("c"), c);
        assert_ne!(names.address_of("a"), a);
    }
}
