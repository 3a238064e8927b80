//! Chooses nodes for each group at the least cost. It is a minimum-cost flow from groups through
//! their zones to nodes, found by cancelling negative cycles, so a start that is already optimal
//! needs only one search.

use std::collections::BTreeSet;

/// A choice that costs less than this is part of the starting solution.
pub const COPIED: i64 = 1 << 10;
/// The cost for each other replica on the same node. It outweighs all the costs that a caller
/// gives.
const LOAD: i64 = 1 << 24;
/// The cost for each other replica of the same group in the same zone. It outweighs all loads.
const CROWDING: i64 = 1 << 44;

/// Nodes are numbered from 0.
pub struct FlowProblem {
    /// Each node's zone.
    pub zones: Vec<usize>,
    /// By group and node, what that choice costs, if it is allowed.
    pub costs: Vec<Vec<Option<i64>>>,
}

/// Following an edge can choose a node for a group, or give that choice up.
struct Edge {
    from: usize,
    to: usize,
    cost: i64,
    toggles: Option<(usize, usize)>,
}

impl FlowProblem {
    /// Chooses `count` nodes for each group, or as many as it allows.
    pub fn solve(&self, count: usize) -> Vec<BTreeSet<usize>> {
        let mut chosen = self.start(count);
        loop {
            let (vertices, edges) = self.changes(&chosen);
            let Some(cycle) = negative_cycle(vertices, &edges) else { return chosen };
            for (group, node) in cycle.into_iter().filter_map(|at| edges[at].toggles) {
                if !chosen[group].remove(&node) {
                    chosen[group].insert(node);
                }
            }
        }
    }

    fn loads(&self, chosen: &[BTreeSet<usize>]) -> Vec<i64> {
        let mut loads = vec![0; self.zones.len()];
        chosen.iter().flatten().for_each(|node| loads[*node] += 1);
        loads
    }

    fn neighbours(&self, nodes: &BTreeSet<usize>, node: usize) -> i64 {
        nodes.iter().filter(|other| self.zones[**other] == self.zones[node]).count() as i64
    }

    /// A greedy choice, which leaves few cycles to be found.
    fn start(&self, count: usize) -> Vec<BTreeSet<usize>> {
        let held = |costs: &Vec<Option<i64>>| {
            (0..costs.len()).filter(|at| costs[*at].is_some_and(|cost| cost < COPIED)).collect()
        };
        let mut chosen: Vec<BTreeSet<usize>> = self.costs.iter().map(held).collect();
        let mut loads = self.loads(&chosen);
        // Each round lets each group change one of its nodes.
        for _ in 0..count.max(1) {
            for (nodes, costs) in chosen.iter_mut().zip(&self.costs) {
                let price = |nodes: &BTreeSet<usize>, loads: &[i64], node: usize| {
                    let crowding = CROWDING * self.neighbours(nodes, node);
                    Some((crowding + LOAD * loads[node] + costs[node]?, node))
                };
                while nodes.len() >= count
                    && let Some((_, node)) =
                        nodes.iter().filter_map(|at| price(nodes, &loads, *at)).max()
                {
                    nodes.remove(&node);
                    loads[node] -= 1;
                }
                while nodes.len() < count
                    && let Some((_, node)) = (0..loads.len())
                        .filter(|at| !nodes.contains(at))
                        .filter_map(|at| price(nodes, &loads, at))
                        .min()
                {
                    nodes.insert(node);
                    loads[node] += 1;
                }
            }
        }
        chosen
    }

    /// The graph in which each cycle is a change of the choices, and costs what that would.
    fn changes(&self, chosen: &[BTreeSet<usize>]) -> (usize, Vec<Edge>) {
        let (sink, mut edges) = (self.zones.len(), Vec::new());
        let mut link = |from, to, cost, toggles| edges.push(Edge { from, to, cost, toggles });
        for (node, load) in self.loads(chosen).into_iter().enumerate() {
            link(sink, node, -LOAD * (load - 1), None);
            link(node, sink, LOAD * load, None);
        }
        let mut vertices = sink + 1;
        for (group, (nodes, costs)) in chosen.iter().zip(&self.costs).enumerate() {
            // The group has a vertex, and after it one for each zone that it is in.
            let zone_of = |node: usize| {
                let first = nodes.iter().position(|other| self.zones[*other] == self.zones[node]);
                first.map_or(vertices, |at| vertices + 1 + at)
            };
            for (at, &node) in nodes.iter().enumerate() {
                let (zone, crowd) = (zone_of(node), self.neighbours(nodes, node));
                link(node, zone, -costs[node].unwrap_or(0), Some((group, node)));
                if zone == vertices + 1 + at {
                    link(zone, vertices, -CROWDING * (crowd - 1), None);
                    link(vertices, zone, CROWDING * crowd, None);
                }
            }
            for (node, cost) in costs.iter().enumerate().filter(|(node, _)| !nodes.contains(node)) {
                if let Some(cost) = *cost {
                    link(zone_of(node), node, cost, Some((group, node)));
                }
            }
            vertices += 1 + nodes.len();
        }
        (vertices, edges)
    }
}

/// The edges of a negative cycle, found by Bellman-Ford. It stops as soon as the shortest paths so
/// far form a loop.
fn negative_cycle(vertices: usize, edges: &[Edge]) -> Option<Vec<usize>> {
    let (mut distances, mut reached_by) = (vec![0; vertices], vec![None; vertices]);
    loop {
        let mut is_settled = true;
        for (at, edge) in edges.iter().enumerate() {
            if distances[edge.from] + edge.cost < distances[edge.to] {
                distances[edge.to] = distances[edge.from] + edge.cost;
                (reached_by[edge.to], is_settled) = (Some(at), false);
            }
        }
        if is_settled {
            return None;
        }
        let mut walks = vec![usize::MAX; vertices];
        for start in 0..vertices {
            let mut vertex = Some(start);
            while let Some(current) = vertex.filter(|current| walks[*current] == usize::MAX) {
                walks[current] = start;
                vertex = reached_by[current].map(|at| edges[at].from);
            }
            if let Some(first) = vertex.filter(|current| walks[*current] == start) {
                let back =
                    |at: &usize| reached_by[edges[*at].from].filter(|_| edges[*at].from != first);
                return Some(std::iter::successors(reached_by[first], back).collect());
            }
        }
    }
}
