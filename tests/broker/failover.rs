//! Leaders die and freeze under load, and the client's users do not notice.

use std::time::Instant;

use nix::sys::signal::Signal;

use crate::rig::{Cluster, SINGLE, Traffic, until};

/// With `--nocapture` it prints how long writes took to resume.
#[test]
fn nothing_acknowledged_is_lost_or_doubled() {
    let mut cluster = Cluster::start(&[SINGLE]);
    cluster.ok("topics create t --partitions 4");
    let traffic = Traffic::start(&cluster.servers);
    for round in 0..20 {
        let (leader, kills) = (cluster.heal(), round % 2 == 0);
        if kills {
            cluster.nodes[leader].kill()
        } else {
            cluster.nodes[leader].signal(Signal::SIGSTOP)
        }
        let started = Instant::now();
        traffic.goes_on();
        println!(
            "{}: resumed after {} ms",
            if kills { "killed" } else { "frozen" },
            started.elapsed().as_millis()
        );
        if !kills {
            cluster.nodes[leader].signal(Signal::SIGCONT);
            until("the old leader follows", || {
                cluster.nodes[leader].json("/healthz")["role"] == "follower"
            });
        }
    }
    let stored = traffic.finish();
    cluster.heal();
    until("every node counts the same", || {
        cluster.nodes.iter().all(|node| node.metrics().tally("t")[0] == stored)
    });
}
