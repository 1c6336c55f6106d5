import zlib


def checksum(data_source, solution_str, ground_truth, extra_info):
    """A reward that varies within any group, even of a random model's responses."""
    return zlib.crc32(solution_str.encode()) % 100 / 100
