import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Relay.java URL: prints the status of three calls and the JVM's proxy port, then waits. */
public class Relay {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int call = 0; call < 3; call++) {
            var body = HttpRequest.BodyPublishers.ofByteArray(new byte[1 << 20]);
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, BodyHandlers.discarding()).statusCode());
        }
        System.out.println("port " + System.getProperty("https.proxyPort") + ".");
        System.in.read();
    }
}
