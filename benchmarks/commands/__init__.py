"""The subcommands of `python -m benchmarks`. Each module has a `main(argv)`."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter

COMMANDS = {
    "speed": "Times ocd and PyTorch on the same device, with random full-size weights.",
    "cli": "Times each ocd command and its Python call, on a small and a 10x larger input.",
    "building": "Measures the time and memory of building a COCO-layout dataset at two sizes.",
    "search": "Measures the time and memory of loading and querying a million objects.",
    "pods": "Analyzes a preset's full-size step on 32 simulated devices.",
    "codit_size": "Counts the parameters and FLOPs of CODiT's CLEVRTex model.",
    "counting": "Measures how often slots=auto finds the object count of a synthetic scene.",
    "tracking": "Scores ways to keep ids through DAVIS's videos or synthetic clips.",
    "retrieval": "Measures how often a detected object's nearest neighbor has its category.",
    "editing": "Measures reconstruction and object removal on synthetic scenes.",
    "fast_variance": "Measures how much :fast raises the variance of the gradient.",
}


def make_parser(command: str) -> ArgumentParser:
    epilog = "commands (default: speed):\n" + "\n".join(
        f"  {name:15}{description}" for name, description in COMMANDS.items()
    )
    return ArgumentParser(
        f"python -m benchmarks {command}",
        description=COMMANDS[command],
        epilog=epilog if command == "speed" else None,
        formatter_class=RawDescriptionHelpFormatter,
    )
