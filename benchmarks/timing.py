"""Processor time, of this process and its children."""

import os
import time


def seconds(action):
    def used():
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    start = used()
    action()
    return used() - start
