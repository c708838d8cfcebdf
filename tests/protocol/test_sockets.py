from support.pools import until
from tensorbroker_protocol.host import sockets


def test_an_answer_that_came_just_before_the_end_is_read(folder):
    router = sockets.listen(f"ipc://{folder}/server")
    link = sockets.Link(f"ipc://{folder}/server", keeps_answers=True)
    link.send(b"question")
    assert sockets.reply(router, router.recv_multipart()[0], b"answer")
    router.close()
    until(link.broken)
    assert link.receive(0) == [b"answer"]
    link.close()
