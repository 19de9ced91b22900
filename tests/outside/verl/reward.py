def compute_score(solution_str, ground_truth, **_):
    return float(solution_str.split()[-1:] == [ground_truth])


def by_chance(solution_str, **_):
    return float(sum(solution_str.encode()) % 3)
