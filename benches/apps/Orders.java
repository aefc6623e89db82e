import java.util.Scanner;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** Fixed work for cost.py: each line of input is a number of orders to price. */
public class Orders {
    static long total;

    public static void main(String[] args) {
        System.out.println("ready");
        for (var input = new Scanner(System.in); input.hasNextInt(); System.out.println("done")) {
            for (int number = input.nextInt(); number > 0; number--) {
                var lines = IntStream.range(number, number + 50).mapToObj(i -> String.format("item %d", i));
                total += lines.collect(Collectors.joining(",")).split(",").length;
            }
        }
    }
}
