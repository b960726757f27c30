import io.lettuce.core.ReadFrom;
import io.lettuce.core.ScanArgs;
import io.lettuce.core.ScanIterator;
import io.lettuce.core.ScriptOutputType;
import io.lettuce.core.cluster.ClusterClientOptions;
import io.lettuce.core.cluster.ClusterTopologyRefreshOptions;
import io.lettuce.core.cluster.RedisClusterClient;
import java.time.Duration;
import java.util.Objects;
import java.util.stream.IntStream;

/** Runs Lettuce commands against the cluster at port {@code arguments[0]}, one round per line of stdin. */
class LettuceCheck {
    public static void main(String[] arguments) throws Exception {
        var keys = IntStream.range(0, 200).mapToObj(index -> "lettuce:" + index).toArray(String[]::new);
        var refreshOptions = ClusterTopologyRefreshOptions.builder().enablePeriodicRefresh(Duration.ofSeconds(1));
        try (var client = RedisClusterClient.create("redis://127.0.0.1:" + arguments[0])) {
            client.setOptions(ClusterClientOptions.builder().topologyRefreshOptions(refreshOptions.build()).build());
            var commands = client.connect().sync();
            var replicaConnection = client.connect();
            replicaConnection.setReadFrom(ReadFrom.REPLICA_PREFERRED);
            for (int round = 0; System.in.read() != -1; round++) {
                var value = "round " + round;
                for (var key : keys) {
                    commands.setex(key, 600, value);
                }
                commands.mget(keys).forEach(pair -> assertEquals(value, pair.getValue()));
                var script = "return redis.call('GET', KEYS[1])";
                assertEquals(value, commands.eval(script, ScriptOutputType.VALUE, "lettuce:7"));
                var scan = ScanIterator.scan(commands, ScanArgs.Builder.matches("lettuce:*").limit(1000));
                assertEquals(keys.length, scan.stream().distinct().toList().size());

                int replicaCount = client.getPartitions().size() > 1 ? 1 : 0;
                commands.upstream().commands().waitForReplication(replicaCount, 30_000);
                for (var key : keys) {
                    assertEquals(value, replicaConnection.sync().get(key));
                }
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
