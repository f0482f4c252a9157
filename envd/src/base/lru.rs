//! Records in order of last use. Time is an argument.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Duration;

use tokio::time::Instant;

/// The time of a use, and a count that tells simultaneous uses apart.
type Use = (Instant, u64);

#[derive(Debug)]
pub(crate) struct Lru<K, V> {
    records: HashMap<K, (V, Use)>,
    order: BTreeMap<Use, K>,
    uses: u64,
}

impl<K, V> Default for Lru<K, V> {
    fn default() -> Self {
        Self { records: HashMap::new(), order: BTreeMap::new(), uses: 0 }
    }
}

impl<K: Clone + Eq + Hash, V> Lru<K, V> {
    pub(crate) fn insert(&mut self, key: K, value: V, now: Instant) {
        self.remove(&key);
        self.uses += 1;
        self.order.insert((now, self.uses), key.clone());
        self.records.insert(key, (value, (now, self.uses)));
    }

    /// Finds a record, and counts that as a use.
    pub(crate) fn renew<Q>(&mut self, key: &Q, now: Instant) -> Option<&mut V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ?Sized,
    {
        let (value, last_use) = self.records.get_mut(key)?;
        let key = self.order.remove(last_use)?;
        self.uses += 1;
        *last_use = (now, self.uses);
        self.order.insert(*last_use, key);
        Some(value)
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        let (value, last_use) = self.records.remove(key)?;
        self.order.remove(&last_use);
        Some(value)
    }

    /// Finds a record, and does not count that as a use.
    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.records.values().map(|(value, _)| value)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.records.values_mut().map(|(value, _)| value)
    }

    /// Removes the least recently used record that `may_go`.
    pub(crate) fn evict(&mut self, may_go: impl Fn(&V) -> bool) -> Option<(K, V)> {
        let key = self.order.values().find(|key| may_go(&self.records[key].0))?.clone();
        self.remove(&key).map(|value| (key, value))
    }

    /// Removes the records that were last used `ttl` ago. One that may not go is renewed.
    pub(crate) fn expire(
        &mut self,
        now: Instant,
        ttl: Duration,
        may_go: impl Fn(&V) -> bool,
    ) -> Vec<(K, V)> {
        let due = self.order.iter().take_while(|((used, _), _)| *used + ttl <= now);
        let due: Vec<K> = due.map(|(_, key)| key.clone()).collect();
        let mut expired = Vec::new();
        for key in due {
            if self.renew(&key, now).is_some_and(|value| may_go(value)) {
                expired.extend(self.remove(&key).map(|value| (key, value)));
            }
        }
        expired
    }

    /// No record, present or future, expires before this.
    pub(crate) fn next_expiry(&self, now: Instant, ttl: Duration) -> Instant {
        self.order.first_key_value().map_or(now, |(&(used, _), _)| used) + ttl
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_postpones_eviction_and_expiry() {
        let (start, ttl) = (Instant::now(), Duration::from_secs(10));
        let mut lru = Lru::default();
        for (key, may_go) in [('a', false), ('b', true), ('c', true), ('d', true)] {
            lru.insert(key, may_go, start);
        }
        lru.renew(&'b', start + ttl / 2);
        assert_eq!(lru.evict(|&may_go| may_go), Some(('c', true)));
        assert_eq!(lru.expire(start + ttl, ttl, |&may_go| may_go), [('d', true)]);
        assert_eq!(lru.next_expiry(start + ttl, ttl), start + ttl / 2 + ttl);
    }
}
