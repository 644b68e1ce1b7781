"""Finds a reading and a write of one variable with no path between them, in the graphs that ran."""

import collections

READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
WRITES = ("AssignAddVariable", "AssignSubVariable", "AssignVariable", "ResourceScatter")


def functions_run_by(step):
    """The graphs, as TensorFlow has rewritten them, that `step` runs for the first time."""
    from tensorflow.python.eager import context

    context.enable_run_metadata()
    try:
        context.export_run_metadata()  # Drops what earlier steps have left.
        step()
        return context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()


def races(step):
    """The names of each such pair."""
    graphs = [
        found.partition_graphs[0]
        if len(found.partition_graphs) == 1
        else found.post_optimization_graph
        for found in functions_run_by(step)
    ]
    graphs = [_Graph(graph) for graph in graphs]
    assert any(graph.writes for graph in graphs), "No graph that writes a variable has run."
    return [pair for graph in graphs for pair in graph.races()]


def _source(edge):
    return edge.lstrip("^").partition(":")[0]


class _Graph:
    def __init__(self, graph):
        self.nodes = {node.name: node for node in graph.node}
        self.writes = [node for node in graph.node if node.op.startswith(WRITES)]
        self.children, self.parents = collections.defaultdict(set), collections.defaultdict(set)
        self.consumed = set()
        for node in graph.node:
            for edge in node.input:
                if (source := self.nodes.get(_source(edge))) is not None:
                    self.children[source.name].add(node.name)
                    self.parents[node.name].add(source.name)
                    self.consumed.update([] if edge.startswith("^") else [source.name])

    def races(self):
        uses = collections.defaultdict(list)
        reads = [n for n in self.nodes.values() if n.op in READS and n.name in self.consumed]
        for node in (*reads, *self.writes):
            variable, branches = self._variable_of(node)
            uses[variable].append((node, branches))
        for write in self.writes:
            variable, branches = self._variable_of(write)
            ordered = _reach(write.name, self.children) | _reach(write.name, self.parents)
            for other, its_branches in uses[variable]:
                exclusive = any(its_branches.get(key, on) != on for key, on in branches.items())
                if other.name not in ordered and not exclusive:
                    yield other.name, write.name

    def _variable_of(self, node):
        """The variable's node, and which side of each conditional `node` is on."""
        branches, edge = {}, node.input[0]
        while (source := self.nodes[_source(edge)]).op in ("Identity", "Switch", "Enter"):
            if source.op == "Switch":
                branches[source.input[1]] = edge.endswith(":1")
            edge = source.input[0]
        return source.name, branches


def _reach(start, edges):
    seen, waiting = {start}, [start]
    while waiting:
        new = edges[waiting.pop()] - seen
        seen |= new
        waiting += new
    return seen
