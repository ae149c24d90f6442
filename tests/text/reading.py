"""What the trainers make of a file, without a run."""

from support import command_line, open_model, sft

from lm_human_preference_details.engine.pretrained import open_base
from lm_human_preference_details.methods.sft import load_demonstrations
from lm_human_preference_details.settings.records import Conventions
from lm_human_preference_details.text.comparisons import ItemReader


def read_items(name, model=None, limit=None, with_eos=False):
    model = model or open_model()
    reader = ItemReader(model.codec, with_eos, limit or model.context)
    return list(reader.items(name, "--label_dataset", label_type=None, num_labels=None))


def read_demonstrations(*flags):
    """Those that lmhp-sft would train on."""
    args = sft.parse_args(command_line(sft, *flags))
    to_train_on, _ = load_demonstrations(open_base(args, Conventions(), stops=True), args.local_batch_size, args)
    return list(to_train_on)
