"""The audit of a face run: its victims, the attacker's data, and the two parts."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bioveil.audit import cost, templates
from bioveil.audit.judge import (
    SEEN_CALIBRATION,
    Audited,
    Judge,
    Part,
    People,
    Victims,
    embed_pixels,
)
from bioveil.audit.linkage import Attacker, UploadAudit
from bioveil.calibration import CALIBRATION_IMAGES
from bioveil.datamodules import FaceDataModule
from bioveil.datamodules.formats.image_set import pixel_seed
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate
from bioveil.metrics.protocols import EvaluationSet, evenly, flagged, gallery_and_queries
from bioveil.nn.pretrained import FeatureDistance
from bioveil.recognizers import load_recognizer
from bioveil.results.records import Outputs

_PUBLIC_IMAGES, _PUBLIC_EMBEDDINGS = 4096, 2048
REPEATED = "a person may be several victims, which lowers linked"


def _people(data: FaceDataModule, name: str | None, seen: list[str]) -> EvaluationSet:
    """The benchmark's unseen people. Failing one that names them, one of pairs will do."""
    try:
        labelled = data.labelled_benchmark(name)
    except BioveilError:
        for dataset in data.evaluation_sets("test"):
            named = dataset.name.casefold() == (name or dataset.name).casefold()
            if named and dataset.identities is None and dataset.pairs:
                return _from_pairs(dataset)
        raise
    return data.unseen_in(labelled, seen)


def _from_pairs(paired: EvaluationSet) -> EvaluationSet:
    """One mated pair of each person, as far as the photos that pairs share tell who is who."""
    read = paired.images
    assert read is not None
    mated = torch.cat([pairs.images[pairs.mated] for pairs in paired.pairs.values()])
    # A thumbnail tells copies apart as well as the whole image does.
    hashes = [pixel_seed(read([index], 32).numpy()) for index in mated.flatten().tolist()]
    photos = np.unique(hashes, return_inverse=True)[1].reshape(-1, 2)
    graph = coo_array((np.ones(len(photos)), tuple(photos.T)), shape=(len(hashes), len(hashes)))
    persons = connected_components(graph, directed=False)[1][photos[:, 0]]
    usable = np.flatnonzero(photos[:, 0] != photos[:, 1])
    first = np.sort(usable[np.unique(persons[usable], return_index=True)[1]])
    kept = mated[torch.from_numpy(first)].flatten().tolist()
    return replace(
        paired,
        files=[paired.files[index] for index in kept],
        identities=torch.arange(len(kept)) // 2,
        flags=(*paired.flags, REPEATED),
        images=lambda chosen, size: read([kept[index] for index in chosen], size),
    )


def _victims(people: EvaluationSet, most: int, size: int) -> Victims:
    """The first two images of people at even steps through the set."""
    assert people.identities is not None
    assert people.images
    if (people.identities.unique(return_counts=True)[1] > 1).sum() < 2:
        raise BioveilError(
            f"{people.name} needs two people with two images each whom the run, the judge and the "
            "attacker have not seen. Name another benchmark with --set."
        )
    first, second, rows = gallery_and_queries(people.identities, 1)
    chosen = evenly(len(rows), most)
    attacked, others = first[rows[chosen]].tolist(), second[chosen].tolist()
    files = [people.files[index] for index in attacked]
    return Victims(people.images(attacked, size), people.images(others, size), files)


def _strangers(data: FaceDataModule, size: int) -> People:
    """The validation people, on whom thresholds are set."""
    held = data.evaluation_sets("validate")[0]
    assert held.identities is not None
    assert held.images
    chosen = evenly(len(held.files), CALIBRATION_IMAGES)
    return People(held.images(chosen.tolist(), size), held.identities[chosen])


def parts(audited: Audited) -> list[Part]:
    built, checkpoint, saved, options, _ = audited
    data: FaceDataModule = built.datamodule
    model = load_recognizer(checkpoint or built.model.load())
    trained_on = data.state_dict()["seen"]
    seen = [*trained_on, *model.seen]
    if options.only != "templates":
        assert checkpoint is not None
        judge = audited.judge(None)
        attacker = Attacker(options.attacker, checkpoint, saved)
        attacker.keep_apart(judge)
        seen += [*judge.seen, *attacker.seen]
        perceptual = FeatureDistance(options.perceptual) if options.perceptual else None
    people = _people(data, options.set, seen)
    victims, strangers = _victims(people, options.victims, model.size), _strangers(data, model.size)
    public = torch.cat(list(data.training_sample(_PUBLIC_IMAGES)))
    public = public[torch.randperm(len(public), generator=torch.Generator().manual_seed(0))]
    flags, attacks = list(dict.fromkeys(people.flags + data.caveats)), options.own_attacks()
    facts: dict[str, object] = {}
    # Now, while the model is on the CPU.
    costs = cost.measure(model) if options.only != "templates" else {}

    def of_uploads(outputs: Outputs) -> dict[str, Estimate]:
        network = model.network
        audit = UploadAudit(network, attacker, attacks, public, victims, options.steps, perceptual)
        title = flagged(people.name, judged_flags)
        rates = audit.run(Judge(judge, strangers, options.fmr), title, outputs)
        outputs.measures |= {f"upload/{name}": value for name, value in costs.items()}
        notes = {"of the strongest attacks": audit.strongest, "left out": audit.left_out}
        facts.update(attacker=attacker.facts, notes={k: v for k, v in notes.items() if v})
        return rates

    def of_templates(outputs: Outputs) -> dict[str, Estimate]:
        from bioveil.audit import sealed  # CrypTen is slow to import

        images = public[:_PUBLIC_EMBEDDINGS], strangers.images, victims.attacked, victims.others
        known, validation, attacked, others = (embed_pixels(model, batch) for batch in images)
        embeddings = templates.Embeddings(known, validation, strangers.identities, attacked, others)
        schemes = templates.schemes(getattr(built.scorers["identification"], "protection", None))
        rates = templates.audit(schemes, embeddings, options.fmr, outputs, attacks)
        threshold = outputs.measures["system/threshold"]
        sealed_rates, measures = sealed.audit(known, attacked, others, threshold)
        outputs.measures |= measures
        return rates | sealed_rates

    planned = []
    if options.only != "templates":
        judged_flags = list(flags)
        # The validation people of a judge with the run's own split were not trained on.
        if list(judge.seen) != trained_on and set(judge.seen) & set(data.validation_names()):
            judged_flags.append(SEEN_CALIBRATION)
        if not judge.seen:
            judged_flags.append("the judge's training people are unknown")
        if options.attacker and not attacker.seen:
            judged_flags.append("the attacker's training people are unknown")
        planned.append(Part("upload", people.name, judged_flags, victims, of_uploads, facts))
    if options.only != "upload":
        planned.append(Part("templates", people.name, flags, victims, of_templates))
    return planned
