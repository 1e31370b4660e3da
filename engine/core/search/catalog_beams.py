"""Chooses the next beams of the searches that keep to a catalog, on the device.

Each search has two top-k groups in a step: one for the beams that live on, and one for those that finish.
"""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.plain import (
    RULE_FIELDS,
    SEARCH_FIELDS,
    Candidates,
    CatalogRule,
    Continuations,
    SearchRow,
)
from inferlab.engine.backends.transfer import download, upload_together
from inferlab.engine.backends.trie import NO_EOS
from inferlab.engine.core.search.beam import CatalogStep, Level
from inferlab.engine.core.search.selection import Pending, PendingLogprobs, Placed, Selector, TopKGroup
from inferlab.engine.steps import UnitKey
from inferlab.engine.trie import Catalog


class CatalogSelector(Selector):
    def launch(
        self,
        hidden: Tensor,
        searches: Sequence[Placed],
        clock: StepClock,
        aborted: AbstractSet[int],
    ) -> Pending:
        groups, row_list, beam_list = self._lay_out(searches)
        backend, seats, rows = self._backend, self._seats, len(row_list)
        own_rules = list(map(_rule, groups))
        table_list: list[int] = []
        finishing = []  # each search's selected beams that finish, which follow all those that live on
        total = len(beam_list)
        for group in groups:
            first, count, wanted = group.rows.start, len(group.tokens), _most_finishing(group)
            table_list += SearchRow(first, count, group.beams.start, group.width)
            table_list += SearchRow(rows + first, count, total, wanted)
            finishing.append(slice(total, total + wanted))
            total += wanted
        most = max(max(rule.most_live, rule.most_finishing, 1) for rule in own_rules)
        lists = [
            row_list * 2,
            beam_list,
            [token for group in groups for token in group.tokens],
            list(
                chain.from_iterable(
                    rule * len(one.tokens) for rule, one in zip(own_rules, groups, strict=True)
                )
            ),
            table_list,
            [max(group.step for group in groups)],
        ]
        row_seats, beam_seats, row_tokens, rules, table, longest = upload_together(lists, backend.device)

        states, nodes = hidden.index_select(0, row_tokens), seats.nodes[row_seats[:rows]]
        found = self._continuations(states, groups, nodes, rules.view(rows, RULE_FIELDS), most)
        candidates = Candidates(found.ids.flatten(0, 1), found.logprobs.flatten(0, 1))
        places, sums = backend.select_beams(
            candidates, seats.sums[row_seats], table.view(-1, SEARCH_FIELDS), table[:0], total
        )
        tokens, logprobs, nodes = (part.view(-1)[places] for part in (found.ids, found.logprobs, found.nodes))
        parents, live = places // most, slice(len(beam_list))
        seats.inherit(beam_seats, row_seats[parents[live]], longest, tokens[live], sums[live])
        seats.nodes[beam_seats] = nodes[live]

        top_logprobs = [self._top_logprobs(group, hidden) for group in groups]
        results = [download(part) for part in (parents % rows, tokens, logprobs, sums, nodes)]
        return partial(_read, groups, finishing, top_logprobs, results)

    def _continuations(
        self, hidden: Tensor, groups: list[TopKGroup], nodes: Tensor, rules: Tensor, most: int
    ) -> Continuations:
        """Logits are made for a block of rows at a time, and neighbours in one trie share a launch."""
        backend, parts = self._backend, []
        for block in backend.logit_blocks(len(hidden)):
            logits = self._head(hidden[block])
            logsumexp = backend.logsumexp(logits)
            in_block = (one for one in groups if one.rows.start < block.stop and one.rows.stop > block.start)
            for trie, (*run,) in groupby(in_block, lambda group: _catalog(group).trie):
                rows = slice(run[0].rows_within(block).start, run[-1].rows_within(block).stop)
                own = slice(rows.start - block.start, rows.stop - block.start)
                fan_out = max(trie.at(group.step).fan_out for group in run)
                where = self._seats.tries[trie], nodes[rows], rules[rows]
                parts.append(backend.continuations(logits[own], logsumexp[own], *where, fan_out, most))
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.ids, part.logprobs, part.nodes) for part in parts), strict=True)
        return Continuations(*(torch.cat(column, dim=1) for column in columns))


def _catalog(group: TopKGroup) -> Catalog:
    assert group.job.catalog is not None
    return group.job.catalog


def _most_finishing(group: TopKGroup) -> int:
    """They are all of one length, so only the `n` with the highest sums could enter the answer."""
    return min(group.job.n, _catalog(group).most_finishing(group.step))


def _rule(group: TopKGroup) -> CatalogRule:
    catalog = _catalog(group)
    branches = catalog.trie.at(group.step).fan_out + 1
    return CatalogRule(
        steps_left=group.job.max_tokens - group.step - 1,
        eos_id=NO_EOS if catalog.eos_id is None else catalog.eos_id,
        most_live=min(group.width, branches),
        most_finishing=min(_most_finishing(group), branches),
    )


def _read(
    groups: list[TopKGroup],
    finishing: list[slice],
    top_logprobs: list[PendingLogprobs],
    results: list[Tensor],
) -> Iterator[tuple[UnitKey, CatalogStep]]:
    rows, tokens, logprobs, sums, nodes = (part.numpy() for part in results)
    for group, own, read_top in zip(groups, finishing, top_logprobs, strict=True):
        selected = Level((rows - group.rows.start).astype(np.int32), tokens, logprobs, sums, read_top())
        finished = replace(selected.only(np.r_[own]), items=_catalog(group).trie.items[nodes[own]])
        yield group.entry.key, CatalogStep(selected.only(np.r_[group.beams]), finished)
