"""Picks the next beams of the searches that keep to a catalog, on the device.

Each search holds two contests in a step: one for the beams that live on, and one for those that finish.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.plain import RULE_FIELDS, SEARCH_FIELDS, Candidates, Continuations
from inferlab.engine.backends.transfer import download, upload_together
from inferlab.engine.backends.trie import NO_END
from inferlab.engine.core.search.beam import BeamSearch, Level
from inferlab.engine.core.search.selection import Contest, Selector
from inferlab.engine.jobs import Update
from inferlab.engine.trie import Catalog


class CatalogSelector(Selector):
    def launch(
        self,
        hidden: Tensor,
        searches: list[BeamSearch],
        ends: list[int],
        clock: StepClock,
        between: Callable[[], object],
    ) -> Callable[[], list[Update]]:
        contests, row_list, pick_list = self._lay_out(searches, ends)
        backend, seats, rows = self._backend, self._seats, len(row_list)
        rule_list: list[int] = []
        table_list: list[int] = []
        finishing = []  # each search's picks that finish, which follow all those that live on
        total = len(pick_list)
        for contest in contests:
            first, count, wanted = contest.rows.start, contest.row_count, _most_finishing(contest.search)
            rule_list += _rule(contest) * count
            table_list += (first, count, contest.picks.start, contest.width, 0, 0)
            table_list += (rows + first, count, total, wanted, 0, 0)
            finishing.append(slice(total, total + wanted))
            total += wanted
        most = max(*rule_list[2::RULE_FIELDS], *rule_list[3::RULE_FIELDS], 1)
        token_list = [token for contest in contests for token in contest.tokens]
        lists = [
            row_list * 2,
            pick_list,
            token_list,
            rule_list,
            table_list,
            [max(one.step for one in searches)],
        ]
        row_seats, pick_seats, row_tokens, rules, table, longest = upload_together(lists, backend.device)

        states, nodes = hidden.index_select(0, row_tokens), seats.nodes[row_seats[:rows]]
        found = self._continuations(states, contests, nodes, rules.view(rows, RULE_FIELDS), most, between)
        candidates = Candidates(found.ids.flatten(0, 1), found.logprobs.flatten(0, 1))
        places, sums = backend.pick_beams(
            candidates, seats.sums[row_seats], table.view(-1, SEARCH_FIELDS), table[:0], total
        )
        tokens, logprobs, nodes = (part.view(-1)[places] for part in (found.ids, found.logprobs, found.nodes))
        parents, live = places // most, slice(len(pick_list))
        seats.inherit(pick_seats, row_seats[parents[live]], longest, tokens[live], sums[live])
        seats.nodes[pick_seats] = nodes[live]

        self._report_alternatives(contests, hidden, between)
        results = [download(part) for part in (parents % rows, tokens, logprobs, sums, nodes)]
        pairs = list(zip(contests, finishing, strict=True))
        return lambda: [update for pair in pairs for update in _deliver(*pair, results)]

    def _continuations(
        self,
        hidden: Tensor,
        contests: list[Contest],
        nodes: Tensor,
        rules: Tensor,
        most: int,
        between: Callable[[], object],
    ) -> Continuations:
        """Logits are made for a block of rows at a time, and neighbours in one trie share a launch."""
        backend, parts = self._backend, []
        for start in range(0, len(hidden), backend.logit_rows):
            logits = self._head(hidden[start : start + backend.logit_rows])
            log_totals, end = backend.log_totals(logits), start + len(logits)
            in_block = (one for one in contests if one.rows.start < end and one.rows.stop > start)
            for trie, (*run,) in groupby(in_block, lambda contest: _catalog(contest.search).trie):
                rows = slice(max(run[0].rows.start, start), min(run[-1].rows.stop, end))
                own = slice(rows.start - start, rows.stop - start)
                fan_out = max(trie.at(contest.search.step).fan_out for contest in run)
                where = self._seats.tries[trie], nodes[rows], rules[rows]
                parts.append(backend.continuations(logits[own], log_totals[own], *where, fan_out, most))
            between()
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.ids, part.logprobs, part.nodes) for part in parts), strict=True)
        return Continuations(*(torch.cat(column, dim=1) for column in columns))


def _catalog(search: BeamSearch) -> Catalog:
    assert search.job.catalog is not None
    return search.job.catalog


def _most_finishing(search: BeamSearch) -> int:
    """They are all of one length, so only the `n` with the highest sums could enter the answer."""
    return min(search.job.n, _catalog(search).most_finishing(search.step))


def _rule(contest: Contest) -> list[int]:
    search, catalog = contest.search, _catalog(contest.search)
    branches = catalog.trie.at(search.step).fan_out + 1
    return [
        search.job.max_tokens - search.picks,
        NO_END if catalog.end_id is None else catalog.end_id,
        min(contest.width, branches),
        min(_most_finishing(search), branches),
    ]


def _deliver(contest: Contest, finishing: slice, results: list[Tensor]) -> list[Update]:
    search = contest.search
    if search.ended:
        return []
    rows, tokens, logprobs, sums, nodes = (part.numpy() for part in results)
    parents, alternatives = (rows - contest.rows.start).astype(np.int32), contest.alternatives()
    picked = Level(parents, tokens, logprobs, sums, alternatives)
    finished = picked.only(np.r_[finishing])
    search.finish(replace(finished, items=_catalog(search).trie.items[nodes[finishing]]), "stop")
    return search.grow(picked.only(np.r_[contest.picks]))
