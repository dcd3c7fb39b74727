//! booblik's wire protocol, and a client that fetches and produces.

pub mod client;
pub mod codec;
pub mod damage;
pub mod frames;
pub mod outbox;
pub mod producer;
