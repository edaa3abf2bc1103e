//! What the tests share: a running server, clients for it, and models made to order. No test is here.

pub mod agent_loop;
pub mod bench;
pub mod dialogue;
pub mod files;
pub mod images;
pub mod model_output;
pub mod protocols;
pub mod reference;
pub mod scripted_model;
pub mod server;
pub mod sockets;
