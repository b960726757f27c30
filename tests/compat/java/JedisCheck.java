import java.util.List;
import java.util.Objects;
import java.util.stream.IntStream;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.JedisCluster;

/** Runs Jedis commands against the cluster at port {@code arguments[0]}, one round per line of stdin. */
class JedisCheck {
    public static void main(String[] arguments) throws Exception {
        var keys = IntStream.range(0, 200).mapToObj(index -> "jedis:" + index).toList();
        try (var client = new JedisCluster(new HostAndPort("127.0.0.1", Integer.parseInt(arguments[0])))) {
            for (int round = 0; System.in.read() != -1; round++) {
                var value = "round " + round;
                keys.forEach(key -> client.setex(key, 600, value));
                try (var pipeline = client.pipelined()) {
                    var replies = keys.stream().map(pipeline::get).toList();
                    pipeline.sync();
                    replies.forEach(reply -> assertEquals(value, reply.get()));
                }
                client.mset("{jedis}a", value, "{jedis}b", "b");
                assertEquals(List.of(value, "b"), client.mget("{jedis}a", "{jedis}b"));
                assertEquals(value, client.eval("return redis.call('GET', KEYS[1])", 1, "jedis:7"));
                System.out.println("ok");
            }
        }
    }

    static void assertEquals(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
