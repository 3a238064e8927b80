//! Black-box tests of the real binary. `MORTARMQ_BIN` names another one, such as a release build.

mod access;
mod cli;
mod client;
mod cluster;
mod codec;
mod consuming;
mod crashes;
mod damage;
mod failover;
mod fixture;
mod framing;
mod groups;
mod hostile;
mod night;
mod observing;
mod ordered;
mod publishing;
mod reclaiming;
mod retries;
mod rig;
mod scraping;
mod websocket;
