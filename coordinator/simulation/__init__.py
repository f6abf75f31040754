"""Replays demand through the real SQL, on a stopped clock, in a scratch database.

history.py, attempts.py           demand, from a live installation
trace.py, cells.py                demand, from a file
settings.py, changes.py           what it is replayed under
crews.py                          the workers that take its jobs
scratch.py, replay.py, halves.py  the replay
figures.py, caveats.py, chart.py  what is said of it
study.py                          all of these, in order
"""
