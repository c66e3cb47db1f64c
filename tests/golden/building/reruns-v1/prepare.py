def double(row):
    return {"n": 2 * row["n"]}
