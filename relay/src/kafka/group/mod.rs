//! One member of a cooperative consumer group, for all the routes of a process that use that group.
//!
//! Each route has a [`seat`], which subscribes the [`member`] to its topic. A rebalance takes away only the partitions
//! that move. The member claims those until their seat has let go of them, so their next owner gets them only in a
//! later generation, in which Kafka refuses every earlier commit.
//!
//! librdkafka's cooperative member cannot serve here. It holds up the whole group while one partition drains, queues
//! commits behind a rebalance, and can take one deleted topic for the loss of all.

pub mod coordinator;
pub mod member;
mod protocol;
pub mod seat;
