"""Classify photos with a trained model. It needs only the weights file; see --help."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("src")))  # so that a clone runs with no install

from quickvit import Prediction
from quickvit.commands import infer
from quickvit.commands.console import output_has_reader, run_script


def main() -> int:
    args = infer.parse_arguments()
    photos = infer.find_photos(args.paths)
    classifier = infer.load_classifier(args)

    with ExitStack() as files:
        print_text = partial(infer.print_text, classifier, args.top_k)
        outputs: list[infer.Output] = [infer.print_json if args.json else print_text]
        if args.attention:
            outputs.append(infer.picture_output(classifier, "attention", args.attention, args.rollout))
        if args.patches:
            outputs.append(infer.picture_output(classifier, "patches", args.patches))
        if args.csv:
            outputs.append(files.enter_context(infer.csv_output(classifier, args.top_k, args.csv)))

        all_read = True
        for result in classifier.stream(photos, processes=True):  # an unreadable photo yields its error
            all_read &= isinstance(result, Prediction)
            for output in outputs:
                output(result)
            if len(outputs) == 1 and not output_has_reader():  # `| head` has seen enough, and no file is waiting
                return 1
    return 0 if all_read else 1


if __name__ == "__main__":
    run_script(main)
