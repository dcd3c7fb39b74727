//! What the routes of a process share if their client settings are the same.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use rdkafka::ClientConfig;

use super::ClientSettings;
use super::shared_member::SharedMember;
use crate::core::Result;
use crate::kafka::pool::ConnectionPool;

pub struct SharedClients {
    pub pool: Rc<ConnectionPool>,
    /// Whether routes join their groups cooperatively, through one member for each group.
    pub(super) is_cooperative: bool,
    /// By the brokers and the group.
    members: RefCell<BTreeMap<(String, String), Weak<SharedMember>>>,
}

impl SharedClients {
    pub fn new(client: &ClientSettings, is_cooperative: bool) -> Rc<Self> {
        Rc::new(Self {
            pool: ConnectionPool::new(client.clone()),
            is_cooperative,
            members: RefCell::default(),
        })
    }

    pub(super) fn member(&self, config: &ClientConfig) -> Result<Arc<SharedMember>> {
        let [brokers, group] = ["bootstrap.servers", "group.id"]
            .map(|name| config.get(name).unwrap_or_default().to_owned());
        let mut members = self.members.borrow_mut();
        members.retain(|_, member| member.strong_count() > 0);
        let known = members.entry((brokers, group)).or_default();
        let member = known
            .upgrade()
            .filter(|it| !it.has_failed())
            .map_or_else(|| SharedMember::start(config), Ok)?;
        *known = Arc::downgrade(&member);
        Ok(member)
    }
}
